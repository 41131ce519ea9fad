"""Tries the transfers before any weight is loaded.

NCCL's and torch's capability checks can pass where transfers hang or corrupt data.
"""

import os
import time
from collections.abc import Callable

import torch
from torch import Tensor

from aioinfer.base.progress import Progress
from aioinfer.config.model import ModelConfig
from aioinfer.distributed import symm_mem
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import TransportError
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState

_SIZES = (64, 1 << 20)  # NCCL chooses its protocol by size
_CALLS = 8  # all-reduces in one graph
_REPLAYS = 10
_MAX_TIME_RATIO = 0.9  # symmetric memory must beat NCCL's time clearly, or noise would decide


def probe(
    collectives: Collectives, parallel: ParallelState, device: Device, progress: Progress
) -> None:
    """Run every collective and pipeline edge once, and check the values."""

    def pattern(rank: int, size: int) -> Tensor:
        return (torch.arange(size) % 251 + rank)[None].float()

    def check(received: Tensor, expected: Tensor) -> None:
        if not torch.equal(collectives.read(received), expected):
            raise TransportError("the transfer delivered wrong values")

    progress.enter("probing collectives")
    for size in _SIZES:
        everyone = torch.cat([pattern(rank, size) for rank in parallel.stage_ranks])
        own = pattern(parallel.rank, size).to(device.id)
        check(collectives.all_reduce(own.clone()), everyone.sum(0, keepdim=True))
        check(collectives.all_gather(own), everyone.view(1, -1))
        if parallel.dcp_size > 1:
            group = torch.cat([pattern(rank, size) for rank in parallel.dcp_ranks])
            check(collectives.dcp_all_gather(own[0]), group)
            addressed = group.to(device.id) * 1000 + own
            check(collectives.dcp_all_to_all(addressed), group + 1000 * own.cpu())
        if not parallel.is_first_stage:
            received = torch.zeros_like(own)
            collectives.receive_from_previous_stage(received)
            check(received, pattern(parallel.rank - parallel.tp_size, size))
        if not parallel.is_last_stage:
            collectives.send_to_next_stage(own)
    check(torch.tensor(collectives.all_reduce_min(parallel.rank + 7)), torch.tensor(7))


class _Rejected(Exception):
    """Symmetric memory will not be used. Every rank raises this at the same point."""


class SymmMemProbe:
    """Adopts symmetric memory for the sizes at which it is right, bit-identical and faster.

    Every rank takes each step together. A hang is left to the start-up deadline, after which the
    server starts over with AIOINFER_SYMM_MEM=0.
    """

    def __init__(
        self, config: ModelConfig, collectives: Collectives, parallel: ParallelState, device: Device
    ) -> None:
        self._config = config
        self._collectives = collectives
        self._tp_size = parallel.tp_size
        self._device = device
        self._generator = torch.Generator(device.id).manual_seed(parallel.rank)

    def run(self, progress: Progress, guest: bool = False) -> tuple[bool, str]:
        """Return whether symmetric memory is used, and a sentence with the timings or the reason.

        A `guest` is inside an application's process, which may open another model later.
        """
        progress.enter("probing symmetric memory")
        try:
            self._agree(self._obstacle(guest))
            return True, f"All-reduces use symmetric memory: {self._choose()}."
        except _Rejected as reason:
            self._collectives.symm_mem = None
            return False, f"All-reduces do not use symmetric memory: {reason}."

    def _obstacle(self, guest: bool) -> str | None:
        if self._device.backend != "nccl":
            return "it needs GPUs"
        if self._device.capability and self._device.capability < 80:
            return "it needs compute capability 8.0"
        if self._tp_size == 1 or self._config.ranks_per_host % self._tp_size:
            return "it needs a -tp of several GPUs within one host"
        # torch numbers its rendezvous by a counter that lasts as long as the process, so a process
        # cannot meet new peers. Nor can an abort end a kernel that spins for a dead peer's flag.
        if self._config.max_restarts:
            return "it cannot outlive a worker, and --max-restarts is set"
        if guest:
            return "a process can set it up only once, and this process is an application's"
        if os.environ.get("AIOINFER_SYMM_MEM") == "0":
            return "AIOINFER_SYMM_MEM is 0"
        return None

    def _choose(self) -> str:
        self._attempt(self._allocate)
        reducer = self._collectives.symm_mem
        assert reducer is not None
        fastest = {}
        timings = []
        for size in symm_mem.SIZES:
            reducer.chosen = {}
            nccl = self._nanoseconds(size)
            times = {}
            for algorithm in symm_mem.algorithms(self._tp_size):
                reducer.chosen = {size: algorithm}
                for dtype in symm_mem.DTYPES:
                    self._check(size, dtype)
                times[algorithm] = self._nanoseconds(size)
            best = min(times, key=times.__getitem__)
            if times[best] < _MAX_TIME_RATIO * nccl:
                fastest[size] = best
            timings.append(
                f"{size >> 10:,} KiB in {times[best] / 1e3:,.1f} us against NCCL's "
                f"{nccl / 1e3:,.1f}{'' if size in fastest else ' (not used)'}"
            )
        reducer.chosen = fastest
        if not fastest:
            raise _Rejected(f"it is no faster, at {', '.join(timings)}")
        return ", ".join(timings)

    def _allocate(self) -> None:
        group = self._collectives.register_tp_group()
        self._collectives.symm_mem = symm_mem.SymmMemAllReduce(group, self._device.id)

    def _check(self, size: int, dtype: torch.dtype) -> None:
        """Check the sums. Successive calls get different values, so that a stale buffer shows."""
        x = torch.zeros((_CALLS, size // dtype.itemsize), dtype=dtype, device=self._device.id)
        run = self._prepare(x)
        x.normal_(generator=self._generator)
        parts = self._gather(x).float()
        run()
        # Each addition rounds once, in whichever order they are done.
        allowed = self._tp_size * torch.finfo(dtype).eps * parts.abs().sum(1)
        is_right = ((x - parts.sum(1)).abs() <= allowed).all()
        self._agree(None if self._collectives.read(is_right) else "its sums are wrong")
        # Ranks that differ in one bit can sample different tokens.
        is_same = (self._gather(x) == x[:, None]).all()
        self._agree(None if self._collectives.read(is_same) else "its sums differ between ranks")

    def _gather(self, x: Tensor) -> Tensor:
        return self._collectives.all_gather(x).view(len(x), self._tp_size, -1)

    def _nanoseconds(self, size: int) -> int:
        """Time one all-reduce of `size` bytes, on the slowest rank."""
        x = torch.zeros((_CALLS, size // 2), dtype=torch.bfloat16, device=self._device.id)
        run = self._prepare(x)
        rounds = []
        for _ in range(3):
            start = time.perf_counter_ns()
            for _ in range(_REPLAYS):
                run()
            self._collectives.read(x[0, :1])
            rounds.append(time.perf_counter_ns() - start)
        return -self._collectives.all_reduce_min(-min(rounds) // (_CALLS * _REPLAYS))

    def _prepare(self, x: Tensor) -> Callable[[], None]:
        """Return a function that all-reduces each row of `x`, from a graph if steps use graphs."""

        def work() -> None:
            for row in x:
                self._collectives.all_reduce(row)

        self._attempt(work)
        if self._config.enforce_eager or not self._device.has_graphs:
            return work
        replays: list[Callable[[], None]] = []
        self._attempt(lambda: replays.append(self._device.capture(work)))
        return replays[0]

    def _attempt(self, action: Callable[[], object]) -> None:
        problem = None
        try:
            action()
        except (RuntimeError, AttributeError) as error:  # AttributeError: torch lacks an operator
            problem = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        self._agree(problem)

    def _agree(self, problem: str | None) -> None:
        if not self._collectives.all_reduce_min(int(problem is None)):
            raise _Rejected(problem or "it failed on another rank")
