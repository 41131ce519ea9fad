"""The engine's counters and histograms, as plain data. Updating them takes no lock."""

import time
from bisect import bisect_left
from typing import Any, get_args

from msgspec import Struct, field

from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.specs.messages import Limits, Step, Transfers

# These are vLLM's buckets, so that quantiles are comparable and recording rules find their `le`.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.0025, 0.005, 0.0075),
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960),
    *(1920, 7680),
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_TRANSFER_ENTRY_BYTES = 12  # three int32 for each block


class Histogram(Struct, array_like=True):
    """A histogram that, unlike prometheus-client's, can observe a value many times in one call."""

    bounds: tuple[float, ...]
    counts: list[int] = []
    sum: float = 0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


def _histogram(*bounds: float) -> Any:
    return field(default_factory=lambda: Histogram(bounds))


class Stats(Struct, array_like=True):
    prompt_tokens: int = 0
    prefill_tokens: int = 0
    """Prompt tokens computed, counted chunk by chunk. `prompt_tokens` counts whole prompts."""
    generated_tokens: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    preemptions: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    stored_blocks: int = 0
    loaded_blocks: int = 0
    disk_written_blocks: int = 0
    disk_read_blocks: int = 0
    disk_errors: int = 0
    disk_bytes: int | None = None
    """The size of the disk tier's folder after the latest write, or None before the first."""
    non_finite_sequences: int = 0
    non_finite_drafter_sequences: int = 0
    ends: dict[FinishReason, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(FinishReason), 0)
    )
    first_token_seconds: Histogram = _histogram(*_FIRST_TOKEN_SECONDS)
    token_gap_seconds: Histogram = _histogram(*_TOKEN_SECONDS)
    mean_token_seconds: Histogram = _histogram(*_TOKEN_SECONDS)
    total_seconds: Histogram = _histogram(*_REQUEST_SECONDS)
    queue_seconds: Histogram = _histogram(*_REQUEST_SECONDS)
    inference_seconds: Histogram = _histogram(*_REQUEST_SECONDS)
    prefill_seconds: Histogram = _histogram(*_REQUEST_SECONDS)
    decode_seconds: Histogram = _histogram(*_REQUEST_SECONDS)
    prompt_sizes: Histogram = _histogram(*_TOKENS)
    reply_sizes: Histogram = _histogram(*_TOKENS)
    longest_replies: Histogram = _histogram(*_TOKENS)
    reply_limits: Histogram = _histogram(*_TOKENS)
    choices: Histogram = _histogram(1, 2, 5, 10, 20)
    step_sizes: Histogram = _histogram(1, *(2**power for power in range(3, 15)))

    def count_request(self, choices: list[Sequence]) -> None:
        self.choices.observe(len(choices))
        self.reply_limits.observe(choices[0].max_length - choices[0].prompt_length)

    def count_admission(self, sequence: Sequence, cached: int) -> None:
        if sequence.reads_cache:
            self.cache_queries += sequence.prompt_length
            self.cache_hits += cached

    def count_submission(self, step: Step, tokens: int) -> None:
        self.step_sizes.observe(tokens)
        self.count_transfers(step.transfers)

    def count_transfers(self, transfers: Transfers | None) -> None:
        if transfers:
            self.stored_blocks += len(transfers.stores) // _TRANSFER_ENTRY_BYTES
            self.loaded_blocks += len(transfers.loads) // _TRANSFER_ENTRY_BYTES

    def count_step(self, sequences: list[Sequence], sampled: list[list[int]]) -> None:
        """`sampled` has the new tokens of the first `len(sampled)` sequences."""
        now = time.monotonic()
        num_generated = 0
        # Sequences that shared their previous step have the same gap, which is observed once.
        previous_times: list[float] = []
        for sequence, tokens in zip(sequences, sampled, strict=False):
            if sequence.finish_reason is None:
                if sequence.last_token_at:
                    previous_times.append(sequence.last_token_at)
                else:
                    sequence.first_token_at = now
                    self.first_token_seconds.observe(now - sequence.arrived_at)
                    self.prompt_tokens += sequence.prompt_length
                sequence.last_token_at = now
                num_generated += len(tokens)
        self.generated_tokens += num_generated
        for since in set(previous_times):
            self.token_gap_seconds.observe(now - since, previous_times.count(since))

    def count_drafts(self, num_accepted: int, num_rejected: int) -> None:
        if num_drafts := num_accepted + num_rejected:
            self.drafts += 1
            self.drafted_tokens += num_drafts
            self.accepted_tokens += num_accepted

    def count_end(self, sequence: Sequence, reason: FinishReason, tokens: int) -> None:
        self.ends[reason] += 1
        if reason == "abort":
            return
        admitted = sequence.admitted_at
        first = sequence.first_token_at
        last = sequence.last_token_at
        self.total_seconds.observe(last - sequence.arrived_at)
        self.queue_seconds.observe(admitted - sequence.arrived_at)
        self.inference_seconds.observe(last - admitted)
        self.prefill_seconds.observe(first - admitted)
        self.decode_seconds.observe(last - first)
        if tokens > 1:
            self.mean_token_seconds.observe((last - first) / (tokens - 1))
        self.prompt_sizes.observe(sequence.prompt_length)
        self.reply_sizes.observe(tokens)


class EngineState(Struct, array_like=True):
    """A snapshot of one engine, from which `/metrics` and the periodic log line are made."""

    limits: Limits
    stats: Stats
    running: int
    waiting: int
    kv_cache_usage: float
    running_adapters: list[str]
    waiting_adapters: list[str]
    kv_cache_idle: float = 0
    """The share of the KV cache that holds cached prefixes which no sequence uses."""
    host_cache_usage: float = 0
