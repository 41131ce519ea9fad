"""What the engine and the ranks say to each other about a step."""

from array import array
from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Struct

MAX_BIASES = 1536
"""For one row: its biases and its stop tokens together."""
LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""
SECOND_SEGMENT = 1 << 30
"""Added to the ids of an encoder's tokens that belong to the second text of a pair."""
MAX_STATES = 16
"""The recurrent states that one decode can keep: its token's, and its drafts'."""
ENCODER_CACHE_TOKENS = 16384
"""The tokens whose features a rank keeps from its vision tower, and so the most of one crop."""

Pooling = Literal["last", "mean", "cls"]


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a row's tokens are drawn. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: dict[int, float] = {}
    allowed_bits: bytes = b""
    """Bit t, little-endian, allows token t. Empty allows all."""
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    """Those that `min_tokens` rules out until then."""
    logprobs: int | None = None
    """Score each drawn token, and list so many alternatives."""
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class DraftSpec(Struct, frozen=True, kw_only=True):
    """A learned drafter."""

    method: Literal["draft_model", "mtp", "eagle3"]
    max_length: int
    """It drafts for no longer sequence."""
    cost: float = 0.0
    """An estimate for one draft, as a share of the target's step."""
    aux_layers: tuple[int, ...] = ()
    """The target's layers whose inputs EAGLE-3 reads."""
    encoded_spec: bytes = b""
    """Its `ModelSpec`, if it is a checkpoint of its own."""


class Speculation(Struct, frozen=True, kw_only=True):
    tokens: int
    """The most that a row drafts at once."""
    min_match: int
    max_match: int
    step_tokens: int
    """Drafts fill a step's decodes up to this many."""
    max_rows: int
    token_cost: float = 0.0
    """An estimate for each of them, as a share of a step."""
    drafter: DraftSpec | None = None
    """Without one, drafts are looked up in the sequence."""


class CacheGroup(Struct, frozen=True, kw_only=True):
    """The layers, on all ranks, that keep the same tokens, and so share a block table."""

    window: int | None = None
    recurrent: bool = False
    """A block then holds a state, and not the entries of `block_size` tokens."""
    blocks_per_page: int = 1


class Limits(Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and every rank agree on."""

    max_length: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int
    """The KV cache's pages, each a block if there is one group. An encoder has none."""
    host_pages: int = 0
    """As many more in the host's memory, for offloaded blocks."""
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    """Full attention's comes first, and the recurrent one last."""
    stages: int = 1
    adapter_slots: int = 0
    speculation: Speculation | None = None
    processed_logprobs: bool = False
    """Drawn tokens are scored by the distribution that they were drawn from."""
    encoder_step_flops: int = 0
    """The vision tower's arithmetic in one step on a CPU. With 0, each crop is encoded whole."""

    @property
    def first_state_column(self) -> int:
        """In a block table, a recurrent group's working states follow the columns of tokens."""
        return -(-self.max_length // (4 * self.block_size)) * 4  # tables stay 16-byte aligned

    @property
    def table_columns(self) -> int:
        return self.first_state_column + MAX_STATES * self.groups[-1].recurrent

    @property
    def cache_tokens(self) -> int:
        """What the cache would hold if the first group had all of it."""
        return self.blocks * self.groups[0].blocks_per_page * self.block_size

    def window_blocks(self, group: int) -> int:
        """How many blocks back the first token of a block reads."""
        return -(-((self.groups[group].window or self.max_length) - 1) // self.block_size)

    def peak_blocks(self, group: int, tokens: int, cached: int = 0) -> int:
        """The most that a sequence holds at once, on its way from `cached` blocks to `tokens`."""
        if self.groups[group].recurrent:
            return 3  # the working state, a snapshot being read, and one being written
        size, behind = self.block_size, self.window_blocks(group)
        step = -(-(size - 1 + self.max_num_batched_tokens) // size)
        return min(-(-tokens // size) - max(0, cached - behind), behind + step)


class Admission(Struct, frozen=True, array_like=True):
    """A sequence takes over a row, replacing all that was in it."""

    row: int
    prompt: int
    """The id under which the arena holds the sequence's tokens."""
    length: int
    cached: int
    """How many of those tokens the KV cache already holds."""
    noise_key: int
    """64 bits made of the seed and the choice."""
    sampling: SamplingParams
    replied: int = 0
    """How many of the tokens were drawn, before a preemption."""
    adapter_slot: int = -1
    pooling: Pooling | None = None
    """Its end makes a vector in this way, and draws no token."""
    grids: list[tuple[int, int, int]] = []
    """For M-RoPE: where each image starts, and its rows and columns of tokens."""

    @property
    def prompt_length(self) -> int:
        return self.length - self.replied


class Pixels(Struct, frozen=True, array_like=True):
    """A piece of what the tower reads for one crop."""

    crop: int
    prompt: int
    """The id under which the arena holds the piece."""
    length: int
    """In the arena's words of four bytes."""
    is_first: bool
    is_last: bool


class EncoderSlice(Struct, frozen=True, array_like=True):
    """A step's part of the vision tower's work on a crop whose pixels have all arrived."""

    crop: int
    flops: int | None
    """None is all that is left, after which the crop has its features."""


class Placement(Struct, frozen=True, array_like=True):
    """A run of a row's tokens that take a crop's features in place of their embeddings."""

    row: int
    offset: int
    """From the row's first token of this step."""
    count: int
    crop: int
    first: int
    """Of the crop's features."""


class ImageWork(Struct, frozen=True, array_like=True):
    freed: list[int] = []
    """Crops whose features are dropped first."""
    pixels: list[Pixels] = []
    placements: list[Placement] = []
    slices: list[EncoderSlice] = []
    """These run after the pixels have arrived, and before the placements."""


class Transfers(Struct, frozen=True, array_like=True):
    """Copies between the KV cache and the host's memory. They run in order, beside the steps."""

    stores: bytes
    """[n, 3]: group, block, host block. They read the blocks as the step before left them."""
    loads: bytes
    """Likewise. They follow the step's `copies`."""
    number: int
    """Of the stores. The loads have the next."""
    pending_transfer_id: int
    """The step needs all transfers up to this number to have ended."""


class DraftPlan(Struct, frozen=True, array_like=True):
    """What a learned drafter does once a step has drawn its tokens."""

    tokens: int
    sequences: list[int]
    """Indexes into the step's rows. Each of them drafts so many tokens."""
    reads: bytes = b""
    """[n, 3]: row, start, count. What a draft model computes first, with those rows in front. A
    start of -1 is the token before the one just drawn, whose place only the device knows."""


class Step(Struct, frozen=True, array_like=True, tag=True):
    """One forward pass, as differences from the last. The byte fields are packed int32."""

    admitted: list[Admission]
    new_blocks: bytes
    """[n, 3]: row, column, block. The groups' tables stand side by side, `table_columns` each."""
    new_tokens: bytes
    """[n, 3]: row, position, token. Stages that do not sample learn of tokens this way."""
    rows: bytes
    counts: bytes
    """How many tokens each of `rows` computes."""
    sampled: int
    """So many of `rows`, from the first, reach their end and draw a token."""
    swaps: list[tuple[int, int]] = []
    """Slots, and the ids of the adapters that take them over first."""
    decodes: int = 0
    """So many of `rows`, from the first, have no prompt left: all but one token are drafts."""
    drafting: bool = False
    """Whether the sampled rows are to draft again."""
    rewinds: bytes = b""
    """[n, 2]: row, and how many of its tokens stand. Other stages learn of wrong drafts so."""
    masked: list[int] = []
    """Indexes into `rows`. If there are any, the step's `Masks` follow it."""
    copies: bytes = b""
    """[n, 3]: group, source block, target block. They come first, one after another."""
    images: ImageWork | None = None
    """A step that only brings pixels has no rows."""
    transfers: Transfers | None = None
    draft_plan: DraftPlan | None = None


class Masks(Struct, frozen=True, array_like=True, tag=True):
    """For each of a step's masked rows, a bit for each token that it may draw."""

    bits: bytes
    drafts: list[int] = []
    """How many of each row's drafts the grammar allows, if any row has some. The masks after them
    follow the row's own."""


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """How likely the token at one position was."""

    sequence: int
    """An index into the step's rows."""
    position: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class StepResult(Struct, array_like=True, tag=True):
    """Results come in the order of their steps."""

    tokens: list[list[int]]
    """The tokens that each sampled row drew."""
    logprobs: list[Logprob] = []
    pooled: list[int] = []
    """Indexes into the step's rows."""
    vectors: bytes = b""
    """float32 [pooled, size]."""
    rejected: list[int] = []
    """If the step was drafting: how many of each sampled row's drafts were wrong."""
    drafts: list[list[int]] = []
    """Likewise, the new drafts that are worth a try."""
    transferred: int = 0
    """On the reporting rank, all `Transfers` up to this number have ended."""
    non_finite: list[int] = []
    """Indexes into the step's rows, of the sequences for which it computed NaN or infinity."""
    non_finite_drafter: list[int] = []
    """The same for a learned drafter, which only makes its drafts wrong."""


class Ranks(Protocol):
    """All that the engine knows of the devices."""

    def store(self, tokens: "array[int]") -> int | None:
        """Hold a prompt for the next step and return its id, or None until there is room."""

    def submit(self, step: Step | None) -> None:
        """Queue a step. None says that no step follows yet, so the last result is due now."""

    def submit_masks(self, masks: Masks) -> None:
        """In the order of their steps."""


class StepListener(Protocol):
    """All that the ranks know of the engine."""

    def on_launch(self) -> None:
        """A GPU has been given a step, so its thread needs the GIL no more for a while."""

    def on_result(self, result: StepResult) -> None: ...

    def on_restart(self) -> None:
        """The ranks have lost all steps, rows and blocks, and take no step until `on_resume`."""

    def on_resume(self, lost_adapters: Mapping[int, str]) -> None:
        """With the adapters that could not be read again, and why."""
