"""What crosses between ranks as tensors: NCCL on GPUs and gloo on CPUs, through the same calls."""

import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from aioinfer.base.progress import Progress
from aioinfer.distributed.symm_mem import SymmMemAllReduce
from aioinfer.errors import ConfigError
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState

T = TypeVar("T")

# Rank 0's loop holds the deadlines: it also sees what torch cannot, and knows whom to blame.
_NEVER = timedelta(days=20)
# torch 2.13 renamed it. Given a list instead, NCCL would gather into a buffer and copy each part.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Collectives:
    """With one rank, every method is free.

    A CUDA graph may hold `all_reduce` and `all_gather`: torch launches them on the current stream,
    and keeps captured work from its watchdog. They must have run once before, since torch makes a
    communicator at its first use. Transfers between stages use a stream of their own, outside
    any graph.
    """

    def __init__(self, parallel: ParallelState, device: Device, progress: Progress) -> None:
        self._parallel = parallel
        self._device = device
        self._progress = progress
        self._connected = False
        self._stage: dist.ProcessGroup | None = None
        self._edges: dict[int, dist.ProcessGroup] = {}
        """A group of two for each neighbouring stage's rank, by that rank."""
        self.symm_mem: SymmMemAllReduce | None = None

    def connect(self, store: Store) -> None:
        parallel, hook = self._parallel, sys.excepthook
        if dist.is_initialized():
            raise ConfigError(
                "Several ranks need torch.distributed's default group, and this process already "
                "has one. Close the model or the group that holds it, or use one rank."
            )
        self._call(
            dist.init_process_group,
            self._device.backend,
            store=store,
            rank=parallel.rank,
            world_size=parallel.world_size,
            timeout=_NEVER,
        )
        self._connected, sys.excepthook = True, hook  # torch puts its own there
        if parallel.pp_size > 1 and parallel.tp_size > 1:
            self._stage, _ = self._call(dist.new_subgroups, parallel.tp_size, timeout=_NEVER)
        # In the world's group, torch would give each pair a communicator, and abort them in turn.
        for sender in range(parallel.world_size - parallel.tp_size):
            pair = sender, sender + parallel.tp_size
            group = self._call(dist.new_group, pair, timeout=_NEVER)
            if parallel.rank in pair:
                self._edges[sum(pair) - parallel.rank] = group

    def disconnect(self) -> None:
        """From any thread. NCCL's is an abort, which also ends kernels that wait for the dead."""
        if not self._connected:
            return
        groups = [dist.group.WORLD, self._stage, *self._edges.values()]
        self._connected = False
        if self._device.backend == "nccl":
            _abort_together([group for group in groups if group is not None])
            dist.distributed_c10d._abort_process_group()  # which now only forgets the groups
        else:
            dist.destroy_process_group()
        self._stage, self._edges, self.symm_mem = None, {}, None

    def file_store(self, path: str) -> Store:
        """For one host, where it takes no port."""
        return FileStore(path, self._parallel.world_size)

    def tcp_store(self, address: tuple[str, int], listener: int) -> Store:
        """Rank 0 serves it on `listener`: left to itself, it would listen on every interface."""
        serves = self._parallel.rank == 0
        return self._call(
            TCPStore,
            *address,
            is_master=serves,
            master_listen_fd=listener if serves else None,
            timeout=_NEVER,
        )

    @property
    def tp_group_name(self) -> str:
        group = self._stage or dist.group.WORLD
        assert group is not None
        return group.group_name

    def all_reduce(self, x: Tensor) -> Tensor:
        """Add up `x` over the stage's ranks, in place."""
        if self.symm_mem and (in_symmetric_memory := self.symm_mem.bind(x)):
            self._call(in_symmetric_memory)
        elif self._parallel.tp_size > 1:
            self._call(dist.all_reduce, x, group=self._stage)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[lines, columns] on each of the stage's ranks to [lines, all their columns]."""
        ranks = self._parallel.tp_size
        if ranks == 1:
            return x
        parts = x.new_empty((ranks, *x.shape))
        self._call(_all_gather_single, parts.flatten(0, 1), x.contiguous(), group=self._stage)
        return parts.transpose(0, 1).flatten(1)

    def send_to_next_stage(self, x: Tensor) -> None:
        peer = self._parallel.rank + self._parallel.tp_size
        self._call(dist.send, x, peer, group=self._edges.get(peer))

    def receive_from_previous_stage(self, into: Tensor) -> None:
        peer = self._parallel.rank - self._parallel.tp_size
        self._call(dist.recv, into, peer, group=self._edges.get(peer))

    def all_reduce_min(self, value: int) -> int:
        """Agree with every rank on the smallest of their values."""
        if self._parallel.world_size == 1:
            return value
        values = torch.tensor([value], device=self._device.id)
        self._call(dist.all_reduce, values, dist.ReduceOp.MIN)
        return int(self.read(values))

    def all_gather_values(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, in the ranks' order. For start-up, since it waits for the device."""
        ranks = self._parallel.world_size
        if ranks == 1:
            return [value]
        packed = msgspec.msgpack.encode(value)
        longest = -self.all_reduce_min(-len(packed))
        own = torch.tensor([len(packed), *packed.ljust(longest)], device=self._device.id)
        everyone = own.new_empty(ranks * len(own))
        self._call(_all_gather_single, everyone, own)
        return [
            msgspec.msgpack.decode(bytes(data[:length]), type=kind)
            for length, *data in self.read(everyone).view(ranks, -1).tolist()
        ]

    def read(self, x: Tensor) -> Tensor:
        """Bring a collective's result to the host. On a GPU, this is where it is waited for."""
        return self._call(x.cpu)

    def measure(self) -> tuple[float, float]:
        """A small all-reduce's seconds and a large one's bytes per second, over every rank."""

        def seconds(values: int, repeats: int) -> float:
            x = torch.zeros(values, device=self._device.id)
            for _ in range(2):  # the first round warms up
                start = time.perf_counter()
                for _ in range(repeats):
                    self._call(dist.all_reduce, x)
                self.read(x[:1])
            return (time.perf_counter() - start) / repeats

        return seconds(1024, 20), (16 << 20) / seconds(4 << 20, 3)

    def _call(self, collective: Callable[..., T], *args: Any, **options: Any) -> T:
        self._progress.waiting = True
        result = collective(*args, **options)
        self._progress.waiting = False  # stays set after an error, which is then a peer's fault
        self._progress.tick()
        return result


def _abort_together(groups: list[dist.ProcessGroup]) -> None:
    """Abort each group on a thread of its own.

    An abort ends its own communicator's kernels at once, but returns only when the device is idle
    and the graphs that hold the communicator are freed. Aborted in turn, the first group would wait
    for a kernel that only a later abort can end.
    """
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
