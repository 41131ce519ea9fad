"""The messages between the engine and the ranks: a `Step` goes out, a `StepResult` comes back.

A row is a running sequence's index in the persistent batch, which every rank keeps on its device.
The arena is the shared memory through which prompts and pixels reach the ranks.
"""

from array import array
from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Struct

MAX_BIASES = 1536
"""The limit on one sequence's `logit_bias` entries and `min_tokens` stop tokens together."""
MAX_BAD_WORD_TOKENS = 2048
"""The limit on the tokens of one sequence's `bad_words` together."""
LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""
SECOND_SEGMENT = 1 << 30
"""Added to the ids of an encoder's tokens that belong to the second text of a pair."""
MAX_STATES = 16
"""The most recurrent states that one decode can keep: one for its token and one per draft."""
ENCODER_CACHE_TOKENS = 16384
"""The size of a rank's cache of image features, in tokens. No crop can be larger."""

Pooling = Literal["last", "mean", "cls"]


class WhisperRules(Struct, frozen=True, kw_only=True):
    """Which tokens Whisper may sample where. See `runner/whisper_rules.py`."""

    header: tuple[tuple[int, int], ...]
    """For each of the output's first tokens, the range of ids that it is sampled from."""
    has_timestamps: bool
    blank: int
    """The id of a lone space."""
    eos: int
    first_timestamp: int
    """The id of the timestamp 0.00."""


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a sequence's tokens are sampled. The defaults leave the distribution unchanged."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: dict[int, float] = {}
    allowed_bits: bytes = b""
    """`allowed_token_ids` as a bitmask: bit t, little-endian, allows token t. Empty allows all."""
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    """Tokens that are banned until the output has `min_tokens` tokens."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens. A run's last token is banned wherever the output ends with the others."""
    logprobs: int | None = None
    """If set, return each sampled token's logprob, and this many top alternatives."""
    logprob_token_ids: tuple[int, ...] = ()
    """If not empty, a sampled token's alternatives are these, and `logprobs` is their number."""
    prompt_logprobs: int | None = None
    whisper: WhisperRules | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class DraftSpec(Struct, frozen=True, kw_only=True):
    """A drafter with weights. The method `dflash` covers DFlash2 and DSpark."""

    method: Literal["draft_model", "mtp", "eagle3", "dflash"]
    max_length: int
    """Longer sequences get no drafts."""
    cost: float = 0.0
    """The estimated time of one draft pass, as a share of the target model's step."""
    aux_layers: tuple[int, ...] = ()
    """The target model's layers whose input hidden states the drafter reads. The model's depth
    stands for the last layer's output."""
    block_size: int = 0
    """The tokens in a block drafter's pass. If 0, each draft takes a pass of one token."""
    block_drafts: int = 0
    """The drafts that one block gives."""
    encoded_spec: bytes = b""
    """The drafter's encoded `ModelSpec`, if it has a checkpoint of its own."""


class Speculation(Struct, frozen=True, kw_only=True):
    tokens: int
    """`num_speculative_tokens`: the most drafts for one sequence in one step."""
    min_match: int
    max_match: int
    """The shortest and the longest n-gram that prompt lookup matches."""
    step_tokens: int
    """The limit on a step's decode tokens and drafts together."""
    max_rows: int
    """A batch with more sequences than this verifies no drafts."""
    tokens_by_batch_size: tuple[tuple[int, int], ...] = ()
    """Sorted pairs of a batch size, and the most drafts for a sequence from that size on."""
    token_cost: float = 0.0
    """The estimated time to verify one draft, as a share of a step."""
    drafter: DraftSpec | None = None
    """If None, drafts come from prompt lookup (n-gram)."""


class CacheGroup(Struct, frozen=True, kw_only=True):
    """A KV cache group: the layers, on all ranks, that keep the same tokens in one block table."""

    window: int | None = None
    recurrent: bool = False
    """If true, a block holds one recurrent state in place of `block_size` tokens' entries."""
    encoder_tokens: int = 0
    """If set, the group is for cross-attention, and holds this many tokens of every sequence."""
    blocks_per_page: int = 1


class Limits(Struct, frozen=True, kw_only=True):
    """The sizes that the scheduler and every rank agree on."""

    max_length: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int
    """The number of pages in the KV cache. With one group, a page is a block. An encoder has 0."""
    host_pages: int = 0
    """The number of pages in host memory, for offloaded blocks."""
    has_disk: bool = False
    """Whether offloaded blocks go on from host memory to files."""
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    """The full-attention group comes first, and the recurrent group last."""
    stages: int = 1
    """The pipeline parallel size."""
    adapter_slots: int = 0
    speculation: Speculation | None = None
    processed_logprobs: bool = False
    """Whether logprobs are those after penalties, temperature and filters, or the raw ones."""
    batch_invariant: bool = False
    encoder_step_flops: int = 0
    """A CPU's budget for the vision encoder in one step. If 0, each crop is encoded in one step."""

    @property
    def first_state_column(self) -> int:
        """In a block table, a recurrent group's working states follow the columns of tokens."""
        tokens = max(self.max_length, *(group.encoder_tokens for group in self.groups))
        return -(-tokens // (4 * self.block_size)) * 4  # tables stay 16-byte aligned

    @property
    def has_states(self) -> bool:
        """Whether the model has recurrent layers."""
        return any(group.recurrent for group in self.groups)

    @property
    def table_columns(self) -> int:
        return self.first_state_column + (MAX_STATES if self.has_states else 0)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache would hold if the first group had every page."""
        return self.blocks * self.groups[0].blocks_per_page * self.block_size

    def window_blocks(self, group: int) -> int:
        """How many earlier blocks the first token of a block attends to."""
        return -(-((self.groups[group].window or self.max_length) - 1) // self.block_size)

    def peak_blocks(self, group: int, tokens: int, cached: int = 0) -> int:
        """The most blocks held at once while a sequence grows from `cached` blocks to `tokens`."""
        if self.groups[group].recurrent:
            return 3  # the working state, a snapshot being read, and one being written
        size = self.block_size
        if encoder_tokens := self.groups[group].encoder_tokens:
            return -(-encoder_tokens // size)
        window = self.window_blocks(group)
        chunk = -(-(size - 1 + self.max_num_batched_tokens) // size)
        return min(-(-tokens // size) - max(0, cached - window), window + chunk)


class Admission(Struct, frozen=True, array_like=True):
    """A new or resumed sequence, which takes over a row and replaces all of the row's state."""

    row: int
    prompt: int
    """The id under which the arena holds the sequence's tokens."""
    length: int
    cached: int
    """How many of the `length` tokens the KV cache already holds."""
    noise_key: int
    """The sampler's 64-bit seed, derived from the request's seed and the choice's index."""
    sampling: SamplingParams
    num_output_tokens: int = 0
    """How many of the `length` tokens are output from before a preemption."""
    adapter_slot: int = -1
    pooling: Pooling | None = None
    """If set, the sequence yields a vector by this method, and samples no token."""
    grids: list[tuple[int, int, int, int | None]] = []
    """For M-RoPE: where each crop starts, its rows and columns of tokens, and its `time`."""

    @property
    def prompt_length(self) -> int:
        return self.length - self.num_output_tokens


class Pixels(Struct, frozen=True, array_like=True):
    """A piece of the vision encoder's serialized inputs for one crop."""

    crop: int
    prompt: int
    """The id under which the arena holds the piece."""
    length: int
    """The piece's size, in units of four bytes."""
    is_first: bool
    is_last: bool


class EncoderSlice(Struct, frozen=True, array_like=True):
    """One step's share of the vision encoder's work on a crop whose pixels have all arrived."""

    crop: int
    flops: int | None
    """None means all remaining work, after which the crop has its features."""


class Placement(Struct, frozen=True, array_like=True):
    """A run of a row's tokens that take a crop's features in place of their embeddings."""

    row: int
    offset: int
    """Where the run starts, counted from the row's first token in this step."""
    count: int
    crop: int
    first: int
    """The index of the run's first feature among the crop's features."""
    is_whole: bool = False
    """Whether the run's tokens attend to each other. Gemma's images do, and its audio does not."""


class EncoderWork(Struct, frozen=True, array_like=True):
    freed: list[int] = []
    """Crops to evict, before any other work."""
    pixels: list[Pixels] = []
    placements: list[Placement] = []
    slices: list[EncoderSlice] = []
    """The encoder runs after `pixels` are received, and before `placements` are applied."""


class Transfers(Struct, frozen=True, array_like=True):
    """Copies between the KV cache and host memory. They run in order, on a side stream."""

    stores: bytes
    """[n, 3]: group, block, host block. Stores read the blocks as the previous step left them."""
    loads: bytes
    """[n, 3]: group, block, host block. Loads start after the step's `copies`."""
    number: int
    """The transfer id of the stores. The loads have the next id."""
    pending_transfer_id: int
    """The step waits until all transfers up to this id have finished."""


class DraftPlan(Struct, frozen=True, array_like=True):
    """A learned drafter's work after a step has sampled its tokens."""

    tokens: int
    sequences: list[int]
    """Indexes into the step's rows, of the sequences that each get `tokens` drafts."""
    reads: bytes = b""
    """[n, 3]: row, start, count. The chunks that a draft model computes to catch up, with those of
    `sequences` first. A start of -1 means the position before the token just sampled, which only
    the device knows.
    """


class Step(Struct, frozen=True, array_like=True, tag=True):
    """The scheduler's output: one forward pass, and the changes to the ranks' state before it.

    Fields of type `bytes` are packed int32 arrays.
    """

    admitted: list[Admission]
    new_blocks: bytes
    """[n, 3]: row, column, block. The groups' tables stand side by side, `table_columns` each."""
    new_tokens: bytes
    """[n, 3]: row, position, token. Sampled tokens, for the pipeline stages that do not sample."""
    rows: bytes
    counts: bytes
    """How many tokens each of `rows` computes."""
    sampled: int
    """The first `sampled` rows reach their last token, and sample a new one."""
    swaps: list[tuple[int, int]] = []
    """Pairs of a LoRA slot and the id of the adapter to copy into it before the forward pass."""
    decodes: int = 0
    """The first `decodes` rows are decodes. Their tokens after the first are drafts."""
    drafting: bool = False
    """Whether the step verifies drafts, and makes new ones for its sampled rows."""
    rewinds: bytes = b""
    """[n, 2]: row, number of computed tokens. Tells the earlier stages about rejected drafts."""
    masked: list[int] = []
    """Indexes into `rows`, of sequences under a grammar. If any, `Masks` follows the step."""
    copies: bytes = b""
    """[n, 3]: group, source block, target block. Copies run in order, before the forward pass."""
    media: EncoderWork | None = None
    """A step that only brings pixels has no rows."""
    transfers: Transfers | None = None
    draft_plan: DraftPlan | None = None


class Masks(Struct, frozen=True, array_like=True, tag=True):
    """The grammar bitmasks for a step's masked rows: one bit for each token that is allowed."""

    bits: bytes
    drafts: list[int] = []
    """How many of each row's drafts the grammar allows, or empty if no row has drafts. In `bits`, a
    row's own mask is followed by the mask after each of those drafts.
    """


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """The logprob and the rank of the token at one position, and the top alternatives."""

    sequence: int
    """An index into the step's rows."""
    position: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class StepResult(Struct, array_like=True, tag=True):
    """The model runner's output for one step. Results arrive in the order of their steps."""

    tokens: list[list[int]]
    """The new tokens of each sampled row: its accepted drafts, if any, and one more."""
    logprobs: list[Logprob] = []
    pooled: list[int] = []
    """Indexes into the step's rows, of the sequences that have their result in `vectors`."""
    vectors: bytes = b""
    """float32 [pooled, size]."""
    rejected: list[int] = []
    """If the step was drafting: how many of each sampled row's drafts were rejected."""
    drafts: list[list[int]] = []
    """If the step was drafting: each sampled row's new draft tokens."""
    transferred: int = 0
    """All transfers up to this id have finished on the rank that reports."""
    non_finite: list[int] = []
    """Indexes into the step's rows, of the sequences for which it computed NaN or infinity."""
    non_finite_drafter: list[int] = []
    """Like `non_finite`, for a learned drafter, whose NaN can only make drafts wrong."""


class Ranks(Protocol):
    """The executor: everything that the engine can ask of the ranks."""

    def store(self, tokens: "array[int]") -> int | None:
        """Put a prompt in the arena for the next step. Return its id, or None if it is full."""

    def submit(self, step: Step | None) -> None:
        """Queue a step. None says that no step follows yet, so the last result is due now."""

    def submit_masks(self, masks: Masks) -> None:
        """Queue a step's masks. Masks must be submitted in the order of their steps."""


class StepListener(Protocol):
    """The events that the ranks report to the engine."""

    def on_launch(self) -> None:
        """A step's kernels have been launched, so the device's thread is done with the GIL."""

    def on_result(self, result: StepResult) -> None: ...

    def on_restart(self) -> None:
        """The ranks have lost all steps, rows and blocks, and take no step until `on_resume`."""

    def on_resume(self, lost_adapters: Mapping[int, str]) -> None:
        """The ranks are back. `lost_adapters` has the error of each that they could not reload."""
