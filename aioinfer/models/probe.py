"""Runs every collective and pipeline edge once, before any weight is loaded, and checks it.

NCCL connects lazily, and its capability checks can pass where transfers hang or corrupt data.
"""

import torch
from torch import Tensor

from aioinfer.checkpoint.sharding import Place
from aioinfer.device import Device
from aioinfer.errors import TransportError
from aioinfer.models.collectives import Collectives
from aioinfer.progress import Progress

_SIZES = (64, 1 << 20)  # NCCL chooses its protocol by size


def probe(collectives: Collectives, place: Place, device: Device, progress: Progress) -> None:
    def pattern(rank: int, size: int) -> Tensor:
        return (torch.arange(size) % 251 + rank)[None].float()

    def check(received: Tensor, expected: Tensor) -> None:
        if not torch.equal(collectives.read(received), expected):
            raise TransportError("the transfer delivered wrong values")

    progress.enter("probing collectives")
    peers = range(place.stage * place.tensor_size, (place.stage + 1) * place.tensor_size)
    for size in _SIZES:
        everyone = torch.cat([pattern(rank, size) for rank in peers])
        own = pattern(place.rank, size).to(device.id)
        check(collectives.sum(own.clone()), everyone.sum(0, keepdim=True))
        check(collectives.join_columns(own), everyone.view(1, -1))
        if not place.is_first_stage:
            received = torch.zeros_like(own)
            collectives.receive_from_previous_stage(received)
            check(received, pattern(place.rank - place.tensor_size, size))
        if not place.is_last_stage:
            collectives.send_to_next_stage(own)
    check(torch.tensor(collectives.least(place.rank + 7)), torch.tensor(7))
