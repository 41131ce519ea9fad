"""The figures of one level of load, and the search for the highest level within the limits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from aioinfer.capacity.client import Reply, ServerError

_PRECISION = 0.1  # the search ends when the answer is known to within this share


class Limits(Struct, frozen=True, kw_only=True):
    ttft_ms: float
    """The limit on the time to first token."""
    tpot_ms: float
    """The limit on a reply's mean time between tokens (time per output token)."""
    attainment: float
    """The percentage of requests that must meet both limits."""

    def admit(self, reply: Reply) -> bool:
        in_time = 1000 * reply.arrivals[0] <= self.ttft_ms
        return in_time and 1000 * (reply.time_per_token or 0) <= self.tpot_ms


class Percentiles(Struct, frozen=True):
    p50: float
    p95: float
    p99: float


class Level(Struct, frozen=True, kw_only=True):
    users: int
    passed: bool
    attainment: float
    """The percentage of requests that met both limits. A failed request meets neither."""
    requests: int
    failures: dict[str, int]
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    longest_pause_ms: Percentiles | None
    """The longest wait between two chunks of each reply."""
    requests_per_s: float
    output_tokens_per_s: float
    mean_prompt_tokens: float
    mean_output_tokens: float
    cached_percent: float | None
    """The share of prompt tokens that were cache hits, if the server reports it."""
    client_cpu_percent: float


def summarize(
    users: int,
    outcomes: Sequence[Reply | ServerError],
    limits: Limits,
    seconds: float,
    cpu_seconds: float,
) -> Level:
    """`outcomes` are those of the requests that started within a window of `seconds`."""
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    failures = Counter(str(outcome) for outcome in outcomes if not isinstance(outcome, Reply))
    attainment = 100 * sum(map(limits.admit, replies)) / len(outcomes)
    prompt_tokens = sum(reply.usage.prompt_tokens for reply in replies)
    output_tokens = sum(reply.usage.completion_tokens for reply in replies)
    cached_tokens = sum(reply.usage.cached_tokens for reply in replies)
    reports_hits = any(reply.usage.prompt_tokens_details for reply in replies)
    streamed = [reply for reply in replies if reply.time_per_token is not None]
    return Level(
        users=users,
        passed=attainment >= limits.attainment,
        attainment=attainment,
        requests=len(outcomes),
        failures=dict(failures.most_common()),
        ttft_ms=_percentiles([reply.arrivals[0] for reply in replies]),
        tpot_ms=_percentiles([reply.time_per_token or 0 for reply in streamed]),
        longest_pause_ms=_percentiles([np.diff(reply.arrivals).max() for reply in streamed]),
        requests_per_s=len(replies) / seconds,
        output_tokens_per_s=output_tokens / seconds,
        mean_prompt_tokens=prompt_tokens / max(len(replies), 1),
        mean_output_tokens=output_tokens / max(len(replies), 1),
        cached_percent=100 * cached_tokens / max(prompt_tokens, 1) if reports_hits else None,
        client_cpu_percent=100 * cpu_seconds / seconds,
    )


def _percentiles(seconds: Sequence[float]) -> Percentiles | None:
    if not seconds:
        return None
    return Percentiles(*(1000 * np.percentile(seconds, (50, 95, 99))).tolist())


def capacity(levels: Sequence[Level]) -> int:
    """The most users that met the limits, or 0."""
    return max((level.users for level in levels if level.passed), default=0)


def next_users(levels: Sequence[Level], max_users: int) -> int | None:
    """Double the users until a level fails, and then bisect. None ends the search."""
    carried = capacity(levels)
    failed = [level.users for level in levels if not level.passed]
    if not failed:
        return min(2 * carried, max_users) if carried < max_users else None
    if min(failed) - carried <= max(1, carried * _PRECISION):
        return None
    return (carried + min(failed)) // 2
