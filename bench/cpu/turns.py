"""Two servers take turns at a workload, so that a machine whose speed drifts slows both alike."""

import statistics
import time
from dataclasses import dataclass, field

from aioinfer.capacity.client import ServerError
from bench.server import Server
from bench.summary import measure, warm_up
from bench.workloads import Workload

_GLANCE_SECONDS = 0.1
_MAX_GLANCES = 50
_IDLE_CORES = 0.25


@dataclass
class Turns:
    """One server's tokens a second, and its own CPU time for a token, in each turn."""

    rates: list[float] = field(default_factory=list)
    cpu_us: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        return f"{self.rate:,.1f} tokens/s ({min(self.rates):,.1f} to {max(self.rates):,.1f})"


def take_turns(servers: list[Server], workload: Workload, repeats: int) -> list[Turns]:
    """Raises `ServerError` if a request fails, since a ratio then means nothing."""
    for server in servers:
        if problem := warm_up(server.target, workload).problem:
            raise ServerError(problem)
        _let_rest(server)
    tokens = workload.requests * getattr(workload, f"{workload.counted}_tokens")
    results = [Turns() for _ in servers]
    for _ in range(repeats):
        for server, turns in zip(servers, results, strict=True):
            before = server.cpu_seconds()
            if (summary := measure(server.target, workload, 1)).problem:
                raise ServerError(summary.problem)
            turns.cpu_us.append(1e6 * (server.cpu_seconds() - before) / tokens)
            turns.rates.append(summary.throughput)
            _let_rest(server)
    return results


def _let_rest(server: Server) -> None:
    """Wait until a server's threads have stopped spinning, or they would slow the next turn."""
    for _ in range(_MAX_GLANCES):
        before = server.cpu_seconds()
        time.sleep(_GLANCE_SECONDS)
        if server.cpu_seconds() - before < _IDLE_CORES * _GLANCE_SECONDS:
            return
