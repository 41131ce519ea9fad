"""aioinfer over a GPU that exists only as a timeline, on which every step takes the same time.

Only the device and the runner are replaced. So what a real runner costs the host is left out,
unless `launches` stands in for it.
"""

import hashlib
import subprocess
import sys
import time
import timeit
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import msgspec
import numpy as np
import psutil
from msgspec.structs import replace
from numpy.typing import NDArray

from aioinfer.loader.memory import wanted_limits
from aioinfer.specs.messages import DraftPlan, DraftSpec, Limits, Step, StepResult
from bench import ROOT
from bench.host.weightless import WeightlessRunner

if TYPE_CHECKING:
    from aioinfer.runner.startup import Startup

STEP_SECONDS = 0.015
LAUNCH_SECONDS = 15e-6
"""The host's work for one eager launch: half of it holds the GIL, and half does not."""
_CONTEXT_SHARE = 1 / 16
"""The part of a block drafter's cost that stores the context, which every step pays. These
projections are that share of the weights that a five-layer drafter for a 27B model reads."""

# `end` is on `time.monotonic`, which processes share. `cpu` is the server's total so far.
_RECORD = np.dtype([(name, np.float64) for name in ("end", "cpu", "drawn", "context", "busy")])
_MAX_STEPS = 1 << 20
_HASH_RELEASES_GIL = 2048  # bytes

_Outcome = tuple[list[int], list[int], list[list[int]]]
"""In a step that drafts: each row's right drafts, its wrong ones, and its new ones."""


class SimulatedDrafter(msgspec.Struct, frozen=True):
    spec: DraftSpec
    acceptance: float
    """How often a draft is right, if the drafts before it were."""


DRAFT_MODEL = SimulatedDrafter(DraftSpec(method="draft_model", max_length=1 << 30, cost=0.1), 0.7)
BLOCK_DRAFTER = SimulatedDrafter(
    DraftSpec(method="dflash", max_length=1 << 30, cost=0.2, block_size=8, block_drafts=7),
    0.8467,  # with 7 drafts, a step then gives 4.8 tokens
)


class Simulation(msgspec.Struct, frozen=True, kw_only=True):
    folder: str
    """The folder for the files through which the benchmark and the server talk."""
    cache_tokens: int
    launches: int = 0
    """The eager launches in each step. With none, a step is one graph, launched at no cost."""
    routed: bool = False
    """All requests go to a second replica, and the CPU time that is recorded is rank 0's."""
    drafter: SimulatedDrafter = DRAFT_MODEL
    """The drafter that runs if the server is told to speculate."""

    def prepare(self, text: list[int]) -> list[str]:
        """Return Python's arguments for a server that draws runs of `text`, and takes flags."""
        np.save(Path(self.folder, "text.npy"), text)
        np.memmap(Path(self.folder, "steps"), _RECORD, "w+", shape=_MAX_STEPS).flush()
        root = str(ROOT)
        code = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as gpu; gpu.main()"
        return ["-c", code, msgspec.json.encode(self).decode()]

    def text(self) -> NDArray[np.int64]:
        return np.asarray(np.load(Path(self.folder, "text.npy")))

    def steps(self) -> NDArray[np.void]:
        """A record of each step so far, and zeros after them. Writing one makes no system call."""
        return np.asarray(np.memmap(Path(self.folder, "steps"), _RECORD, "r+"))


@dataclass(frozen=True, slots=True)
class _Pending:
    tokens: NDArray[np.int64]
    end: float
    outcome: _Outcome | None = None
    is_ready = False

    def wait(self) -> StepResult:
        time.sleep(max(0, self.end - time.monotonic()))
        if self.outcome is None:
            return StepResult(self.tokens.tolist())
        right, wrong, drafts = self.outcome
        tokens = [line[: n + 1] for line, n in zip(self.tokens.tolist(), right, strict=True)]
        return StepResult(tokens, rejected=wrong, drafts=drafts)


class SimulatedRunner(WeightlessRunner):
    def __init__(self, limits: Limits, simulation: Simulation) -> None:
        self.limits = limits
        self._launches = simulation.launches
        self._drafter = simulation.drafter
        self._text, self._records = simulation.text(), simulation.steps()
        self._starts = np.zeros(limits.max_num_seqs, np.int64)  # positions in the text
        self._lengths = np.zeros(limits.max_num_seqs, np.int64)
        self._load = _bytes_hashed_in(LAUNCH_SECONDS / 2)
        self._free_at = self._busy = 0.0
        self._random = np.random.default_rng(0)
        self._steps = 0
        self._rank_0 = psutil.Process().parent() if simulation.routed else None

    def forward(self, step: Step, read_prompt: object) -> None:
        for each in step.admitted:
            self._starts[each.row] = each.noise_key % len(self._text)
            self._lengths[each.row] = each.cached
        self._lengths[np.frombuffer(step.rows, np.int32)] += np.frombuffer(step.counts, np.int32)
        if not self._launches:
            self._queue(STEP_SECONDS)
        for _ in range(self._launches):
            until = time.monotonic() + LAUNCH_SECONDS / 2
            while time.monotonic() < until:
                pass
            hashlib.md5(self._load, usedforsecurity=False)
            self._queue(STEP_SECONDS / self._launches)

    def sample(self, step: Step, masks: object = None) -> _Pending:
        rows = np.frombuffer(step.rows, np.int32)[: step.sampled]
        places, drawn = self._starts[rows] + self._lengths[rows], step.sampled
        outcome: _Outcome | None = None
        if step.drafting and step.sampled:
            tried = np.frombuffer(step.counts, np.int32)[: step.sampled] - 1
            tried[step.decodes :] = 0
            run_lengths = self._random.geometric(1 - self._drafter.acceptance, len(rows)) - 1
            right = np.minimum(run_lengths, tried)
            self._lengths[rows] -= tried - right
            places, drawn = places - tried, drawn + right.sum()
            outcome = right.tolist(), (tried - right).tolist(), [[] for _ in rows]
        if self.limits.speculation and (passes := self._draft_passes(step.draft_plan)):
            self._queue(passes * self._drafter.spec.cost * STEP_SECONDS)
        cpu = sum(self._rank_0.cpu_times()[:2]) if self._rank_0 else time.process_time()
        record = self._free_at, cpu, drawn, self._lengths[rows].sum(), self._busy
        self._records[self._steps] = record
        self._steps += 1
        places = places[:, None] + np.arange(1 + max(outcome[0]) if outcome else 1)
        return _Pending(self._text[places % len(self._text)], self._free_at, outcome)

    def _draft_passes(self, plan: DraftPlan | None) -> float:
        if self._drafter.spec.block_size:
            return 1 if plan and plan.sequences else _CONTEXT_SHARE
        if plan and plan.reads:
            return plan.tokens if plan.sequences else 1
        return 0

    def _queue(self, seconds: float) -> None:
        """Work starts once it has been launched and the work before it has ended."""
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        self._busy += seconds


def _bytes_hashed_in(seconds: float) -> bytes:
    """Hashing keeps a core busy without the GIL, as a driver does. A sleep would overshoot."""
    sample = bytes(1 << 16)
    took = min(timeit.repeat(lambda: hashlib.md5(sample, usedforsecurity=False), number=1))
    return bytes(max(_HASH_RELEASES_GIL, int(len(sample) * seconds / took)))


def main() -> None:
    # Only the server needs torch.
    from aioinfer.cli import main as cli
    from aioinfer.cli import worker
    from aioinfer.machine.device import Device
    from aioinfer.replicas.policy import CacheAwarePolicy

    program = sys.orig_argv[:4]
    simulation = msgspec.json.decode(sys.argv.pop(1), type=Simulation)
    popen, choose = subprocess.Popen, CacheAwarePolicy.choose

    def spawn(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        if worker.__name__ in command:
            command = [*program, *command[command.index(worker.__name__) :]]
        return popen(command, **options)

    class SimulatedDevice(Device):
        name = "simulated GPU"
        is_gpu = True

        def memory_share(self, fraction: float) -> int:
            return int((80 << 30) * fraction)

    def run(startup: "Startup", *_: object) -> SimulatedRunner:
        spec = replace(startup.spec, drafter=simulation.drafter.spec)
        wanted = wanted_limits(startup.config, spec, on_gpu=True)
        blocks = max(simulation.cache_tokens, wanted.max_length) // wanted.block_size + 1
        return SimulatedRunner(replace(wanted, blocks=blocks), simulation)

    with (
        patch("aioinfer.machine.device.open_device", return_value=SimulatedDevice()),
        patch("aioinfer.runner.startup.Startup.run", run),
        patch.object(subprocess, "Popen", spawn) if simulation.routed else nullcontext(),
        patch.object(CacheAwarePolicy, "choose", lambda self, x, _: choose(self, x, {1: 0})),
    ):
        if sys.argv[1] == worker.__name__:
            worker.main(*sys.argv[2:])
        cli.main()
