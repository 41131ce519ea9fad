"""Lays out a matrix in 16 bits for matrix.c or tiles.c, and multiplies float32 inputs by it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aioinfer.kernels.native.binding import CStruct

_TILE_TOKENS = 16
_TILE_SIDE = 32


class Packer:
    """Keeps bfloat16 weights as they are, and all others as float16, which has three more bits.

    A packed matrix is an ordinary tensor, so other values can be packed into it later.
    """

    def __init__(self, c: Any, stored_dtype: torch.dtype, rounds_inputs: bool) -> None:
        self._c = c
        self.dtype = torch.bfloat16 if stored_dtype == torch.bfloat16 else torch.float16
        self._uses_tiles = rounds_inputs and c.has_bfloat16 and self.dtype == torch.bfloat16

    def pack(self, weight: Tensor, packed: Tensor | None = None) -> Tensor:
        """Lay out a weight [outputs, inputs] in `packed`, or in a new tensor."""
        weight = self._narrow(weight).contiguous()
        outputs, inputs = weight.shape
        if self._uses_tiles:
            shape = _padded(outputs, _TILE_SIDE), _padded(inputs, _TILE_SIDE)
        else:
            shape = _padded(outputs, 2 * self._c.lanes), inputs
        if packed is None:
            packed = weight.new_empty(shape)  # torch aligns it to 64 bytes
        assert packed.shape == shape
        pack = self._c.pack_tiles if self._uses_tiles else self._c.pack
        pack(self._describe(packed, outputs, inputs), weight.data_ptr())
        return packed

    def product(
        self, packed: Tensor, outputs: int, inputs: int, bias: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        """The function x @ weight.T + bias."""
        c = self._c
        matrix = self._describe(packed, outputs, inputs)

        def in_panels(x: Tensor) -> Tensor:
            x = x.contiguous()
            y = x.new_empty((x.shape[0], outputs))
            c.multiply(matrix, y.data_ptr(), x.data_ptr(), x.shape[0])
            return y

        def in_tiles(x: Tensor) -> Tensor:
            x = x.contiguous()
            tokens = x.shape[0]
            y = x.new_empty((tokens, outputs))
            padded = _padded(tokens, _TILE_TOKENS), _padded(inputs, _TILE_SIDE)
            rounded = x.new_empty(padded, dtype=torch.bfloat16)
            c.multiply_tiles(matrix, y.data_ptr(), x.data_ptr(), rounded.data_ptr(), tokens)
            return y

        multiply = in_tiles if self._uses_tiles else in_panels
        return multiply if bias is None else lambda x: multiply(x).add_(bias)

    def _narrow(self, weight: Tensor) -> Tensor:
        """The weight in 16 bits. A value beyond the type's range becomes its largest."""
        if weight.dtype == self.dtype:
            return weight
        largest = torch.finfo(self.dtype).max
        return weight.to(self.dtype).clamp_(-largest, largest)

    def _describe(self, packed: Tensor, outputs: int, inputs: int) -> CStruct:
        return CStruct("matrix", packed, outputs, inputs, self.dtype == torch.float16)


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
