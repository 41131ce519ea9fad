"""Finds one shape's fastest settings.

Knobs are searched one at a time, so an option costs at most one compile. Every option must pass the
start-up check before it is timed.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from itertools import count
from statistics import geometric_mean, median
from typing import NamedTuple

from aioinfer.errors import FaultError
from aioinfer.kernels.candidates.base import Candidates, Knob, Settings
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.selection import KernelCheck, describe, require_sound
from aioinfer.kernels.table import Candidate
from aioinfer.machine.device import Device

log = logging.getLogger(__name__)

MIN_GAIN = 1.02
"""A knob leaves its default only for an option this much faster. A smaller gain may be noise."""

_SAMPLES = 5
_MIN_SAMPLE_CALLS = 64  # enough that a sample's one synchronization is negligible


class Outcome(NamedTuple):
    settings: Settings
    speedup: float
    """The speedup over the default, by the geometric mean of all timed steps."""


def search(candidates: Candidates, device: Device) -> Outcome:
    """Raises `FaultError` if the default kernel itself is wrong."""
    return _Search(candidates, device).run()


class _Search:
    def __init__(self, candidates: Candidates, device: Device) -> None:
        self._candidates = candidates
        self._device = device
        self._target = candidates.target
        self._check = KernelCheck(device, self._target.dtype, self._target.cache_dtype)
        self._seeds = count()

    def run(self) -> Outcome:
        knobs = self._candidates.knobs()
        start = settings = self._first_right_settings(knobs[0])
        for knob in knobs:
            settings = self._search_knob(settings, knob)
        if settings == start:
            return Outcome(start, 1.0)
        default = self._candidate(start)
        # The winner is timed again, since the lowest of many noisy times is biased.
        steps = sorted({step for knob in knobs for step in knob.steps})
        speedup = self._seconds(default, steps) / self._seconds(self._candidate(settings), steps)
        return Outcome(settings, speedup) if speedup > 1 else Outcome(start, 1.0)

    def _first_right_settings(self, knob: Knob) -> Settings:
        """The defaults. If those fail, the knob may turn off a library that is at fault."""
        default = self._candidate({})
        if (fault := self._fault(default)) is None:
            return {}
        without = {knob.name: "off"}
        if "off" in knob.options and self._fault(self._candidate(without)) is None:
            return without
        raise FaultError(f"its default kernel, {default.name}, fails its check: {fault}")

    def _search_knob(self, settings: Settings, knob: Knob) -> Settings:
        """Return the settings with the knob's fastest option that is right."""
        best = settings
        to_beat = self._seconds(self._candidate(settings), knob.steps) / MIN_GAIN
        for option in knob.options:
            trial = {**settings, knob.name: option}
            candidate = self._candidate(trial)
            try:
                fault = self._fault(candidate)
                seconds = self._seconds(candidate, knob.steps) if fault is None else math.inf
            except Exception as error:  # from a variant or a capture that the check does not run
                fault = describe(error)
                seconds = math.inf
                require_sound(self._device, f"The kernel {candidate.name} failed: {fault}")
            if fault is not None:
                log.info("Skipping %s=%s: %s", knob.name, option, fault.splitlines()[0])
            elif seconds < to_beat:
                best = trial
                to_beat = seconds
        return best

    def _candidate(self, settings: Settings) -> Candidate:
        return self._candidates.ranked(settings)[0]

    def _fault(self, candidate: Candidate) -> str | None:
        shape = self._candidates.shape
        return self._check.fault(candidate.for_shape(shape), shape, next(self._seeds))

    def _seconds(self, candidate: Candidate, steps: Sequence[str]) -> float:
        """A candidate's time, as the geometric mean over the steps."""
        cases = Cases(self._device.id, self._target.dtype, cache_dtype=self._target.cache_dtype)
        return geometric_mean(
            self._seconds_per_call(self._candidates.timed_calls(step, candidate.function, cases))
            for step in steps
        )

    def _seconds_per_call(self, calls: Sequence[Callable[[], object]]) -> float:
        """Time the calls through a CUDA graph, so that launch overhead does not count."""
        device = self._device

        def work() -> None:
            for call in calls:
                call()

        work()  # compiles the kernels, and creates the libraries' handles
        replay = device.capture(work) if device.has_graphs else work
        repeats = -(-_MIN_SAMPLE_CALLS // len(calls)) if device.is_gpu else 1
        samples = []
        for _ in range(_SAMPLES if device.is_gpu else 1):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                replay()
            device.synchronize()
            samples.append((time.perf_counter() - start) / (repeats * len(calls)))
        return median(samples)
