"""Packs a bfloat16 weight for matrix.c or amx.c. Each gives the function x @ weight.T."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from aioinfer.kernels.native.binding import struct

_TILE_TOKENS = 16
_TILE_SIDE = 32


def in_panels(c: Any, weight: Tensor) -> Callable[[Tensor], Tensor]:
    outputs, inputs = weight.shape
    packed = weight.new_empty((_padded(outputs, 2 * c.lanes), inputs))  # torch aligns to 64 bytes
    c.pack(packed.data_ptr(), weight.data_ptr(), outputs, inputs)
    plan = struct("matrix", packed, outputs, inputs)

    def product(x: Tensor) -> Tensor:
        x, tokens = x.contiguous(), x.shape[0]
        y = x.new_empty((tokens, outputs))
        c.multiply(plan, y.data_ptr(), x.data_ptr(), tokens)
        return y

    return product


def in_tiles(c: Any, weight: Tensor) -> Callable[[Tensor], Tensor]:
    outputs, inputs = weight.shape
    columns = _padded(inputs, _TILE_SIDE)
    packed = weight.new_empty((_padded(outputs, _TILE_SIDE), columns))
    c.pack_tiles(packed.data_ptr(), weight.data_ptr(), outputs, inputs)
    plan = struct("matrix", packed, outputs, inputs)

    def product(x: Tensor) -> Tensor:
        x, tokens = x.contiguous(), x.shape[0]
        y = x.new_empty((tokens, outputs))
        parts = x.new_empty((_padded(tokens, _TILE_TOKENS), columns))
        c.multiply_tiles(plan, y.data_ptr(), x.data_ptr(), parts.data_ptr(), tokens)
        return y

    return product


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
