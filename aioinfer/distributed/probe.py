"""Runs every collective and pipeline edge once, before any weight is loaded, and checks it.

NCCL connects lazily, and its capability checks can pass where transfers hang or corrupt data.
"""

import torch
from torch import Tensor

from aioinfer.device import Device
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import TransportError
from aioinfer.parallel import ParallelState
from aioinfer.progress import Progress

_SIZES = (64, 1 << 20)  # NCCL chooses its protocol by size


def probe(
    collectives: Collectives, parallel: ParallelState, device: Device, progress: Progress
) -> None:
    def pattern(rank: int, size: int) -> Tensor:
        return (torch.arange(size) % 251 + rank)[None].float()

    def check(received: Tensor, expected: Tensor) -> None:
        if not torch.equal(collectives.read(received), expected):
            raise TransportError("the transfer delivered wrong values")

    progress.enter("probing collectives")
    peers = range(parallel.pp_rank * parallel.tp_size, (parallel.pp_rank + 1) * parallel.tp_size)
    for size in _SIZES:
        everyone = torch.cat([pattern(rank, size) for rank in peers])
        own = pattern(parallel.rank, size).to(device.id)
        check(collectives.all_reduce(own.clone()), everyone.sum(0, keepdim=True))
        check(collectives.all_gather(own), everyone.view(1, -1))
        if not parallel.is_first_stage:
            received = torch.zeros_like(own)
            collectives.receive_from_previous_stage(received)
            check(received, pattern(parallel.rank - parallel.tp_size, size))
        if not parallel.is_last_stage:
            collectives.send_to_next_stage(own)
    check(torch.tensor(collectives.all_reduce_min(parallel.rank + 7)), torch.tensor(7))
