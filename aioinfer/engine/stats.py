"""The engine's counts, in plain numbers. Counting takes no lock, and next to nothing per token."""

import time
from bisect import bisect_left
from collections import Counter

from aioinfer.engine.sequence import FinishReason, Sequence

# vLLM's bounds, so that quantiles compare and recording rules find their `le`.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960),
    *(1920, 7680),
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    """Unlike prometheus-client's, it can count one value for a whole batch at once."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Stats:
    def __init__(self) -> None:
        self.prompt_tokens = self.generated_tokens = 0
        self.cache_queries = self.cache_hits = 0
        self.preemptions = 0
        self.drafts = self.drafted_tokens = self.accepted_tokens = 0
        self.ends: dict[FinishReason, int] = {"stop": 0, "length": 0, "abort": 0}
        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.token_gap_seconds = Histogram((0.0025, 0.005, 0.0075, *_TOKEN_SECONDS))
        self.mean_token_seconds = Histogram(self.token_gap_seconds.bounds)
        self.total_seconds = Histogram(_REQUEST_SECONDS)
        self.queue_seconds = Histogram(_REQUEST_SECONDS)
        self.inference_seconds = Histogram(_REQUEST_SECONDS)
        self.prefill_seconds = Histogram(_REQUEST_SECONDS)
        self.decode_seconds = Histogram(_REQUEST_SECONDS)
        self.prompt_sizes = Histogram(_TOKENS)
        self.reply_sizes = Histogram(_TOKENS)
        self.longest_replies = Histogram(_TOKENS)
        self.reply_limits = Histogram(_TOKENS)
        self.choices = Histogram((1, 2, 5, 10, 20))
        self.step_sizes = Histogram((1, *(2**power for power in range(3, 15))))

    def count_request(self, choices: list[Sequence]) -> None:
        self.choices.observe(len(choices))
        self.reply_limits.observe(choices[0].max_length - choices[0].prompt_length)

    def count_admission(self, sequence: Sequence, cached: int) -> None:
        if sequence.reads_cache:
            self.cache_queries += sequence.prompt_length
            self.cache_hits += cached

    def count_step(self, sequences: list[Sequence], drawn: list[list[int]]) -> None:
        now, gaps = time.monotonic(), list[float]()
        for sequence, tokens in zip(sequences, drawn, strict=True):
            if sequence.finish_reason is None:
                if sequence.last_token_at:
                    gaps.append(sequence.last_token_at)
                else:
                    sequence.first_token_at = now
                    self.first_token_seconds.observe(now - sequence.arrived_at)
                    self.prompt_tokens += sequence.prompt_length
                sequence.last_token_at = now
                self.generated_tokens += len(tokens)
        for since, times in Counter(gaps).items():
            self.token_gap_seconds.observe(now - since, times)

    def count_drafts(self, right: int, wrong: int) -> None:
        self.drafts += right + wrong > 0
        self.drafted_tokens += right + wrong
        self.accepted_tokens += right

    def count_end(self, sequence: Sequence, reason: FinishReason, tokens: int) -> None:
        self.ends[reason] += 1
        if reason == "abort":
            return
        admitted, first, last = (
            sequence.admitted_at,
            sequence.first_token_at,
            sequence.last_token_at,
        )
        self.total_seconds.observe(last - sequence.arrived_at)
        self.queue_seconds.observe(admitted - sequence.arrived_at)
        self.inference_seconds.observe(last - admitted)
        self.prefill_seconds.observe(first - admitted)
        self.decode_seconds.observe(last - first)
        if tokens > 1:
            self.mean_token_seconds.observe((last - first) / (tokens - 1))
        self.prompt_sizes.observe(sequence.prompt_length)
        self.reply_sizes.observe(tokens)
