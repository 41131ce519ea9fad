"""One prompt and one reply to it, as the scheduler sees them."""

import secrets
import sys
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from aioinfer.errors import AioinferError
from aioinfer.multimodal.crops import ImageSpan
from aioinfer.specs.messages import Logprob, Pooling, SamplingParams
from aioinfer.text.grammar import Matcher

FinishReason = Literal["stop", "length", "abort"]

TRIAL_TOKENS = 16
"""That a sequence has to add alone, once it is suspected of making ranks fail."""


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    tokens: "array[int]"
    """The prompt, then the tokens that results have confirmed."""
    max_length: int
    order: tuple[int, int]
    """Priority, then arrival. The lowest runs first, and the highest is preempted first."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    noise_key: int = 0
    stop_tokens: frozenset[int] = frozenset()
    cache_key: bytes = b""
    """Only sequences with equal keys share blocks."""
    reads_cache: bool = True
    may_be_reused: bool = True
    """Whether another sequence can have its key. If not, its state is worth no snapshot."""
    may_be_chunked: bool = True
    adapter: int | None = None
    parent: "Sequence | None" = None
    """An earlier choice of the same prompt, which computes and scores that prompt for all."""
    images: tuple[ImageSpan, ...] = ()
    pooling: Pooling | None = None
    """It then ends in `vector`, and not in tokens."""
    matcher: Matcher | None = None
    """Of a grammar. Only the masks' thread may use it."""
    on_failure: Callable[[AioinferError], None] = lambda _: None
    on_tokens: Callable[["Sequence"], None] = lambda _: None
    is_unread: bool = False
    """Its reader knows of new tokens already, and needs no `on_tokens`."""

    prompt_length: int = field(init=False)
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    """What the prefix cache saved at the first admission."""
    row: int | None = None
    block_hashes: list[int] = field(default_factory=list)
    capacity: int = 0
    """Up to so many tokens, it decodes with the blocks that it has."""
    prefill_start: int = 0
    """How many tokens the prefix cache held when it was last admitted."""
    pending_transfer_id: int = 0
    """The transfer that brings the last of them from the host, until a step has waited for it."""
    num_computed_tokens: int = 0
    """How many tokens, at most, are in the KV cache once all submitted steps have run."""
    in_flight: int = 0
    """How many of those steps draw for it."""
    decoding: bool = False
    matched: int = 0
    """How many tokens of the reply have been handed to `matcher`."""
    drafts: list[int] = field(default_factory=list)
    """Those that its last result found worth a try."""
    drafted: int = 0
    """How many a learned drafter makes for it in its latest step."""
    num_draft_computed_tokens: int = 0
    """How many of its tokens, at least, a draft model has computed once all steps have run."""
    acceptance_rate: float = 0.5
    """About the share of its recent drafts that were right."""
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    """By position."""
    vector: bytes = b""
    faults: int = 0
    """The ranks' failures that it was running at."""
    alone_until: int = 0
    """While it is shorter than this, it is suspected of causing them, and shares no step."""
    admitted_step: int = 0
    """The number of the step that last admitted the sequence."""
    first_written: int = sys.maxsize
    """The earliest position that the sequence has computed itself, over all its admissions."""
    is_isolated: bool = False
    """The sequence shares no block and tries no draft, so any NaN that it computes is its own."""
    may_draft: bool = True

    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def awaits_parent(self) -> bool:
        parent = self.parent
        return bool(
            parent and not (parent.decoding or parent.first_token_at or parent.finish_reason)
        )

    @property
    def is_suspect(self) -> bool:
        return len(self.tokens) < self.alone_until

    def suspect(self) -> None:
        self.alone_until = len(self.tokens) + TRIAL_TOKENS

    def isolate(self) -> None:
        """Only while the sequence holds no blocks."""
        self.is_isolated = True
        self.may_draft = False
        self.cache_key = secrets.token_bytes(16)
        self.block_hashes = []
        self.cached_tokens = 0

    def confirm(self, token: int) -> FinishReason | None:
        """Append a drawn token, and say whether it ends the sequence."""
        if len(self.tokens) < self.max_length:  # a request may want no token at all
            self.tokens.append(token)
            if token in self.stop_tokens:
                return "stop"
        return "length" if len(self.tokens) == self.max_length else None
