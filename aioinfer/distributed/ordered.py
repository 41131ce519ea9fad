"""An all-reduce that adds each value's parts in the order of the ranks.

NCCL's order depends on the tensor's size and on where a value lies in it, and so on the batch.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Exchange = Callable[[Tensor, Tensor], object]
"""A collective that fills its first argument from the ranks' second arguments."""

_MAX_GATHERED_BYTES = 1 << 20  # above this, the traffic costs more than a second collective does


def all_reduce_in_order(x: Tensor, ranks: int, all_gather: Exchange, all_to_all: Exchange) -> None:
    """Every rank adds up all of a small tensor, and a slice of a large one."""
    flat = x.reshape(-1)
    if x.nbytes <= _MAX_GATHERED_BYTES:
        parts = flat.new_empty(ranks * len(flat))
        all_gather(parts, flat)
        x.copy_(_sum(parts, ranks).view(x.shape))
        return
    if missing := -len(flat) % ranks:
        flat = F.pad(flat, (0, missing))
    parts = flat.new_empty(len(flat))
    all_to_all(parts, flat)
    all_gather(parts, _sum(parts, ranks).to(x.dtype))
    x.copy_(parts[: x.numel()].view(x.shape))


def _sum(parts: Tensor, ranks: int) -> Tensor:
    first, second, *others = parts.view(ranks, -1)
    total: Tensor = first.float() + second
    for part in others:
        total += part
    return total
