"""What crosses between ranks as tensors: NCCL on GPUs and gloo on CPUs, through the same calls."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, ProcessGroup, Store, TCPStore  # type: ignore[attr-defined]

from aioinfer.base.progress import Progress
from aioinfer.distributed.groups import NO_TIMEOUT, ProcessGroups
from aioinfer.distributed.ordered import all_reduce_in_order
from aioinfer.distributed.symm_mem import SymmMemAllReduce
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState

T = TypeVar("T")

_SENDER, _RECEIVER = 0, 1  # the ranks within a group of two, between one stage and the next
# torch 2.13 renamed this function. The variant that takes a list would copy each part once more.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Collectives:
    """One rank's transfers to its peers. With a single rank, no method does any work.

    A CUDA graph may hold the collectives within a stage: torch launches them on the current stream,
    and keeps captured work from its watchdog. Each must have run once before, since torch makes a
    communicator at its first use, and NCCL its connections. Transfers between stages use a stream
    of their own, outside any graph.
    """

    def __init__(self, parallel: ParallelState, device: Device, progress: Progress) -> None:
        self._parallel = parallel
        self._device = device
        self._progress = progress
        self._groups: ProcessGroups | None = None
        self._world: ProcessGroup | None = None
        self._stage: ProcessGroup | None = None
        self._dcp: ProcessGroup | None = None
        self._from_previous: ProcessGroup | None = None
        self._to_next: ProcessGroup | None = None
        self.symm_mem: SymmMemAllReduce | None = None
        self.batch_invariant = False
        """Whether `all_reduce` must add up the ranks' parts in a fixed order."""

    def connect(self, store: Store) -> None:
        parallel = self._parallel
        rank = parallel.rank
        tp_size = parallel.tp_size
        self._groups = ProcessGroups(store, self._device, rank)
        join = self._groups.join
        self._world = self._stage = self._call(join, range(parallel.world_size), "world")
        if parallel.pp_size > 1 and tp_size > 1:
            self._stage = self._call(join, parallel.stage_ranks, "tp")
        self._dcp = self._stage
        if 1 < parallel.dcp_size < tp_size:
            self._dcp = self._call(join, parallel.dcp_ranks, "dcp")
        # In the world's group, torch would give each pair a communicator, and abort them in turn.
        if not parallel.is_first_stage:
            self._from_previous = self._call(join, [rank - tp_size, rank], "pp")
        if not parallel.is_last_stage:
            self._to_next = self._call(join, [rank, rank + tp_size], "pp")

    def disconnect(self) -> None:
        """Leave every group. Any thread may call this method."""
        groups = self._groups
        self._groups = None
        if groups is not None:
            groups.leave()
            self._world = self._stage = self._dcp = self._from_previous = self._to_next = None
            self.symm_mem = None

    def file_store(self, path: str) -> Store:
        """A store for the ranks of one host, which needs no port."""
        return FileStore(path, self._parallel.world_size)

    def tcp_store(self, address: tuple[str, int], listener: int) -> Store:
        """Rank 0 serves the store on `listener`. By default torch listens on every interface."""
        serves = self._parallel.rank == 0
        return self._call(
            TCPStore,
            *address,
            is_master=serves,
            master_listen_fd=listener if serves else None,
            timeout=NO_TIMEOUT,
        )

    def register_tp_group(self) -> str:
        """Return the name of the stage's group, for symmetric memory."""
        assert self._groups is not None and self._stage is not None
        return self._groups.register(self._stage)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Add up `x` over the stage's ranks, in place."""
        ranks = self._parallel.tp_size
        if self.batch_invariant and ranks > 2:  # two parts have the same sum in either order
            group = _joined(self._stage)
            gather = partial(self._call, _all_gather_single, group=group)
            scatter = partial(self._call, dist.all_to_all_single, group=group)
            all_reduce_in_order(x, ranks, gather, scatter)
        elif self.symm_mem and (in_symmetric_memory := self.symm_mem.bind(x)):
            self._call(in_symmetric_memory)
        elif ranks > 1:
            self._call(dist.all_reduce, x, dist.ReduceOp.SUM, _joined(self._stage))
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the stage's [rows, columns] tensors into one of [rows, ranks * columns]."""
        ranks = self._parallel.tp_size
        if ranks == 1:
            return x
        parts = x.new_empty((ranks, *x.shape))
        self._call(_all_gather_single, parts.flatten(0, 1), x.contiguous(), _joined(self._stage))
        return parts.transpose(0, 1).flatten(1)

    def dcp_all_gather(self, x: Tensor) -> Tensor:
        """Stack the tensors of the ranks that share out a cache: [ranks, *x.shape]."""
        parts = x.new_empty((self._parallel.dcp_size, *x.shape))
        self._call(_all_gather_single, parts.flatten(0, 1), x.contiguous(), _joined(self._dcp))
        return parts

    def dcp_all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[n]` to the nth rank that shares out a cache, and stack what each has sent."""
        received = torch.empty_like(parts)
        self._call(dist.all_to_all_single, received, parts, group=_joined(self._dcp))
        return received

    def send_to_next_stage(self, x: Tensor) -> None:
        self._call(dist.send, x, group=_joined(self._to_next), group_dst=_RECEIVER)

    def receive_from_previous_stage(self, into: Tensor) -> None:
        group = _joined(self._from_previous)  # `dist.recv` would look the sender up in a table
        self._call(lambda: group.recv([into], _SENDER, 0).wait())

    def all_reduce_min(self, value: int) -> int:
        """Agree with every rank on the smallest of their values."""
        if self._parallel.world_size == 1:
            return value
        values = torch.tensor([value], device=self._device.id)
        self._call(dist.all_reduce, values, dist.ReduceOp.MIN, _joined(self._world))
        return int(self.read(values))

    def all_gather_values(self, value: T, kind: type[T]) -> list[T]:
        """Return every rank's value, in order. This waits for the device, so no step may use it."""
        ranks = self._parallel.world_size
        if ranks == 1:
            return [value]
        packed = msgspec.msgpack.encode(value)
        longest = -self.all_reduce_min(-len(packed))
        own = torch.tensor([len(packed), *packed.ljust(longest)], device=self._device.id)
        everyone = own.new_empty(ranks * len(own))
        self._call(_all_gather_single, everyone, own, _joined(self._world))
        return [
            msgspec.msgpack.decode(bytes(data[:length]), type=kind)
            for length, *data in self.read(everyone).view(ranks, -1).tolist()
        ]

    def read(self, x: Tensor) -> Tensor:
        """Bring a collective's result to the host. On a GPU, the wait for peers happens here."""
        return self._call(x.cpu)

    def measure(self) -> tuple[float, float]:
        """Return a small all-reduce's latency in seconds, and a large one's bytes per second."""

        def seconds(values: int, repeats: int) -> float:
            x = torch.zeros(values, device=self._device.id)
            for _ in range(2):  # the first round warms up
                start = time.perf_counter()
                for _ in range(repeats):
                    self._call(dist.all_reduce, x, dist.ReduceOp.SUM, _joined(self._world))
                self.read(x[:1])
            return (time.perf_counter() - start) / repeats

        return seconds(1024, 20), (16 << 20) / seconds(4 << 20, 3)

    def _call(self, collective: Callable[..., T], *args: Any, **options: Any) -> T:
        self._progress.waiting = True
        result = collective(*args, **options)
        self._progress.waiting = False  # stays set after an error, which is then a peer's fault
        self._progress.tick()
        return result


def _joined(group: ProcessGroup | None) -> ProcessGroup:
    """torch would take None for its default group, which may be an application's."""
    if group is None:
        raise RuntimeError("the rank has left its process groups")
    return group
