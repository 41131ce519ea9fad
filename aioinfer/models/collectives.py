"""What crosses between ranks as tensors: NCCL on GPUs and gloo on CPUs, through the same calls."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aioinfer.checkpoint.sharding import Place
from aioinfer.device import Device
from aioinfer.progress import Progress

# Rank 0's loop holds the deadlines: it also sees what torch cannot, and knows whom to blame.
_NEVER = timedelta(days=20)


class Collectives:
    """With one rank, every method is free."""

    def __init__(self, place: Place, device: Device, progress: Progress) -> None:
        self._place = place
        self._device = device
        self._progress = progress
        self._stage: dist.ProcessGroup | None = None

    def connect(self, store_file: str) -> None:
        """Meet the other ranks through a file, since a TCP store listens on every interface."""
        place = self._place
        self._call(
            dist.init_process_group,
            "nccl" if self._device.is_gpu else "gloo",
            store=dist.FileStore(store_file, place.world_size),
            rank=place.rank,
            world_size=place.world_size,
            timeout=_NEVER,
        )
        if place.stages > 1 and place.tensor_size > 1:
            self._stage, _ = self._call(dist.new_subgroups, place.tensor_size, timeout=_NEVER)

    def sum(self, x: Tensor) -> Tensor:
        """Add up `x` over the stage's ranks, in place."""
        if self._place.tensor_size > 1:
            self._call(dist.all_reduce, x, group=self._stage)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """[lines, columns] on each of the stage's ranks to [lines, all their columns]."""
        ranks = self._place.tensor_size
        if ranks == 1:
            return x
        parts = x.new_empty((ranks, *x.shape))
        self._call(dist.all_gather, list(parts.unbind()), x, group=self._stage)
        return parts.transpose(0, 1).flatten(1)

    def send_to_next_stage(self, x: Tensor) -> None:
        self._call(dist.send, x, self._place.rank + self._place.tensor_size)

    def receive_from_previous_stage(self, into: Tensor) -> None:
        self._call(dist.recv, into, self._place.rank - self._place.tensor_size)

    def least(self, value: int) -> int:
        """Agree with every rank on the smallest of their values."""
        if self._place.world_size == 1:
            return value
        values = torch.tensor([value], device=self._device.id)
        self._call(dist.all_reduce, values, dist.ReduceOp.MIN)
        return int(self._call(values.item))

    def _call(self, collective: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._progress.waiting = True
        result = collective(*args, **options)
        self._progress.waiting = False  # stays set after an error, which is then a peer's fault
        self._progress.tick()
        return result
