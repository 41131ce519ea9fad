"""Times device work, free of launch gaps and of a warm L2 cache."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

_SAMPLES = 9
_MIN_CALLS = 8  # in one graph, so that the graph's own launch is lost among them
_MAX_INPUT_SETS = 128  # inputs too small to fill the cache with this many are bound by launches


def input_sets(device: str, size: int) -> int:
    """How many sets of `size` bytes to take in turn, so that none is still cached when reused."""
    if device == "cpu":
        return 1
    cache: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(math.ceil(4 * cache / size), _MAX_INPUT_SETS)


def seconds_per_call(device: str, calls: Sequence[Callable[[], object]]) -> float:
    """The median over several passes through `calls`, which do equal work on different inputs."""
    if device == "cpu":
        return _time_on_host(calls)
    for call in calls:  # compiles kernels and makes library handles, which a capture forbids
        call()
    calls = [*calls] * math.ceil(_MIN_CALLS / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]  # kept, or all would share one buffer in the cache

    # Replays are queued back to back, so the device never waits for the host between two events.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(a.elapsed_time(b) for a, b in pairwise(events))
    return milliseconds / 1000 / len(outputs)


def _time_on_host(calls: Sequence[Callable[[], object]]) -> float:
    """One pass, since interpreted kernels are slow and their times mean nothing."""
    began = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - began) / len(calls)
