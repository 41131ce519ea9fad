"""One prompt and one completion of it, as the scheduler sees them."""

import sys
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from aioinfer.base.fairness import Client
from aioinfer.errors import AioinferError
from aioinfer.multimodal.crops import MediaSpan
from aioinfer.specs.messages import Logprob, Pooling, SamplingParams
from aioinfer.text.grammar import Matcher

if TYPE_CHECKING:
    from aioinfer.engine.kv_cache.conversations import Turn

FinishReason = Literal["stop", "length", "abort"]

TRIAL_TOKENS = 16
"""Tokens that a suspected sequence must generate alone before it rejoins the batch."""


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    # What the request asks for.
    tokens: "array[int]"
    """The prompt, followed by the output tokens that have come back from the ranks."""
    max_length: int
    """The limit on the prompt and the output together."""
    order: tuple[int, int]
    """Priority, then arrival. The lowest runs first, and the highest is preempted first."""
    client: Client = field(default_factory=Client)
    sampling: SamplingParams = field(default_factory=SamplingParams)
    noise_key: int = 0
    """The seed of the sampler's noise."""
    stop_tokens: frozenset[int] = frozenset()
    cache_key: bytes = b""
    """Covers the cache salt and the adapter. Only sequences with equal keys share blocks."""
    reads_cache: bool = True
    may_be_reused: bool = True
    """Whether another sequence can have the same `cache_key`. If not, no snapshot is taken."""
    may_be_chunked: bool = True
    adapter: int | None = None
    parent: "Sequence | None" = None
    """With `n` > 1, the first choice, which computes the prompt and its logprobs for the others."""
    media: tuple[MediaSpan, ...] = ()
    pooling: Pooling | None = None
    """If set, the sequence yields `vector` and samples no token."""
    matcher: Matcher | None = None
    """The grammar's state for structured output. Only the `Masker`'s thread may advance it."""
    prompt_length: int = field(init=False)

    # What goes back to the caller.
    on_failure: Callable[[AioinferError], None] = lambda _: None
    on_tokens: Callable[["Sequence"], None] = lambda _: None
    has_unread_tokens: bool = False
    """The reader already knows that there are new tokens, so `on_tokens` waits for the end."""
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    """Prompt tokens that the prefix cache held at the first admission, as `usage` reports them."""
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    """Logprobs by token position."""
    vector: bytes = b""

    # Scheduling.
    row: int | None = None
    """The sequence's index in the ranks' persistent batch, or None unless it is running."""
    num_computed_tokens: int = 0
    """Tokens in the KV cache once all submitted steps have run, if every draft is accepted."""
    num_steps_in_flight: int = 0
    """Submitted steps that will bring the sequence a token, or its vector."""
    is_decoding: bool = False
    """The last chunk of the prefill has been scheduled."""
    block_hashes: list[int] = field(default_factory=list)
    turn: "Turn | None" = None
    is_returning: bool = False
    """The prompt continues an earlier one, so the sequence's blocks are protected from scans."""
    capacity: int = 0
    """The length up to which the sequence can decode without calling the KV cache manager."""
    prefill_start: int = 0
    """Tokens that the prefix cache held at the latest admission."""
    pending_transfer_id: int = 0
    """The transfer that loads the last of the cached blocks, until a step has waited for it."""
    num_matched_tokens: int = 0
    """Output tokens that have been fed to `matcher`."""

    # Speculative decoding.
    may_draft: bool = True
    drafts: list[int] = field(default_factory=list)
    """The draft tokens that the latest result proposed."""
    num_planned_drafts: int = 0
    """Draft tokens that a learned drafter makes in the sequence's latest scheduled step."""
    num_draft_computed_tokens: int = 0
    """A lower bound on the tokens that a draft model has computed once all steps have run."""
    acceptance_rate: float = 0.5
    """A moving average of the share of drafts that were accepted."""

    # Quarantine.
    faults: int = 0
    """Rank failures that happened while the sequence was running."""
    trial_end: int = 0
    """The sequence is a suspect, and runs alone, until it has this many tokens."""
    is_isolated: bool = False
    """The sequence shares no block and verifies no draft, so any NaN in it is its own."""
    admitted_step: int = 0
    """The number of the step that last admitted the sequence."""
    first_computed_position: int = sys.maxsize
    """The earliest position that the sequence has computed itself, over all its admissions."""

    # Metrics, in `time.monotonic` seconds. A time is 0 until it is reached.
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        """Tokens that a prefill has left."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def has_unsplittable_images(self) -> bool:
        """Whether an image must be in one chunk, because its tokens attend to each other."""
        return bool(self.media) and any(span.crop.is_whole for span in self.media)

    @property
    def awaits_parent(self) -> bool:
        """Whether `parent` has yet to put the prompt in the prefix cache."""
        parent = self.parent
        return bool(
            parent and not (parent.is_decoding or parent.first_token_at or parent.finish_reason)
        )

    @property
    def is_suspect(self) -> bool:
        return len(self.tokens) < self.trial_end

    def suspect(self) -> None:
        self.trial_end = len(self.tokens) + TRIAL_TOKENS

    def start_prefill(self, row: int, num_cached_tokens: int, step: int) -> None:
        self.row = row
        self.num_computed_tokens = self.prefill_start = num_cached_tokens
        self.admitted_step = step
        self.first_computed_position = min(self.first_computed_position, num_cached_tokens)

    def leave_row(self) -> None:
        self.row = None
        self.num_computed_tokens = 0
        self.is_decoding = False
        self.pending_transfer_id = 0
        self.num_planned_drafts = 0

    def append_last_token(self, token: int) -> FinishReason:
        """Append a token that is a stop token, or that reaches `max_length`."""
        if len(self.tokens) == self.max_length:  # the request has `max_tokens=0`
            return "length"
        self.tokens.append(token)
        return "stop" if token in self.stop_tokens else "length"
