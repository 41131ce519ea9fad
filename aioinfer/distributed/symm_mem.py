"""Small all-reduces through torch's symmetric memory, where each GPU reads its peers' buffers.

A decode step is bound by the latency of its all-reduces, and these kernels skip NCCL's ring.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

SIZES = (16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20)
"""An algorithm is chosen for each of these sizes in bytes, and serves the tensors up to it."""
DTYPES = (torch.bfloat16, torch.float32)  # torch has no kernel for float16

_ALIGNMENT = 16

Algorithm = Callable[[Tensor, Tensor, str], object]


def _one_shot(shared: Tensor, x: Tensor, group: str) -> None:
    """Every rank reads and adds up all of every buffer."""
    torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", group, x)


def _two_shot(shared: Tensor, x: Tensor, group: str) -> None:
    """Each rank adds up a slice, and then reads the other slices."""
    torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(x), "sum", group, x)


def algorithms(ranks: int) -> list[Algorithm]:
    return [_one_shot, _two_shot] if ranks in (2, 4, 8) else [_one_shot]


class SymmMemAllReduce:
    def __init__(self, group: str, device: torch.device) -> None:
        """The ranks exchange their buffers in the first all-reduce.

        An operator waits for its peers without the GIL, which rank 0 needs to keep its deadline.
        """
        from torch.distributed import _symmetric_memory

        self._group = group
        self._buffer = _symmetric_memory.empty(SIZES[-1], dtype=torch.uint8, device=device)
        self.chosen: dict[int, Algorithm] = {}
        """The algorithm for each of `SIZES`. A size that is missing here stays with NCCL."""

    def bind(self, x: Tensor) -> Callable[[], object] | None:
        """Return a function that all-reduces `x` in place, or None if NCCL is to do that.

        Every rank comes to the same answer.
        """
        size = next((size for size in SIZES if x.nbytes <= size), 0)
        is_aligned = x.nbytes % _ALIGNMENT == x.storage_offset() * x.itemsize % _ALIGNMENT == 0
        if not (size in self.chosen and x.dtype in DTYPES and x.is_contiguous() and is_aligned):
            return None
        shared = self._buffer[: x.nbytes].view(x.dtype)
        return partial(self.chosen[size], shared, x.view(-1), self._group)
