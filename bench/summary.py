"""Runs a workload several times, and reduces the runs to one set of figures."""

import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np
import uvloop
from msgspec import Struct

from aioinfer.capacity.client import Target
from bench.client import Run, send
from bench.workloads import Workload

PERCENTILES = (50, 90, 99)


class Summary(Struct, frozen=True, kw_only=True):
    workload: Workload
    median: dict[str, float]
    """Each figure's median over the runs."""
    runs: list[dict[str, float]]
    failures: dict[str, int]
    """How many requests failed for each reason, in all runs together."""

    @property
    def throughput(self) -> float:
        return self.median[f"{self.workload.counted}_tokens_per_s"]

    @property
    def problem(self) -> str | None:
        if not self.failures:
            return None
        reasons = "".join(f"\n  {n} x {reason}" for reason, n in self.failures.items())
        sent = self.workload.requests * len(self.runs)
        return f"{sum(self.failures.values())} of {sent} requests failed:{reasons}"


def warm_up(target: Target, workload: Workload) -> Summary:
    return measure(target, workload.warm_up(), repeats=1)


def measure(target: Target, workload: Workload, repeats: int) -> Summary:
    return summarize(workload, [uvloop.run(send(target, workload)) for _ in range(repeats)])


def summarize(workload: Workload, runs: Sequence[Run]) -> Summary:
    figures = [_figures(run) for run in runs]
    keys = dict.fromkeys(key for run in figures for key in run)
    return Summary(
        workload=workload,
        median={key: statistics.median(run[key] for run in figures if key in run) for key in keys},
        runs=figures,
        failures=dict(Counter(reason for run in runs for reason in run.failures).most_common()),
    )


def _figures(run: Run) -> dict[str, float]:
    """Rates are over the whole wall time. A failed request takes time and yields no tokens."""
    usages = [reply.usage for reply in run.replies]
    figures = {
        "seconds": run.seconds,
        "requests_per_s": len(usages) / run.seconds,
        "input_tokens_per_s": sum(usage.prompt_tokens for usage in usages) / run.seconds,
        "output_tokens_per_s": sum(usage.completion_tokens for usage in usages) / run.seconds,
        "cached_tokens": sum(usage.cached_tokens for usage in usages),
        "reads_with_text": sum(len(reply.arrivals) for reply in run.replies),
        "client_cpu_percent": 100 * run.client_cpu_seconds / run.seconds,
    }
    decoded = [r for r in run.replies if r.time_per_token is not None]
    latencies = {
        "first_token": [reply.arrivals[0] for reply in run.replies],
        "per_token": [reply.time_per_token or 0 for reply in decoded],
        "chunk_gap": [gap for reply in decoded for gap in np.diff(reply.arrivals).tolist()],
    }
    for name, seconds in latencies.items():
        if seconds:
            for percent, value in zip(
                PERCENTILES, np.percentile(seconds, PERCENTILES), strict=True
            ):
                figures[f"{name}_p{percent}_ms"] = 1000 * float(value)
    return figures
