"""FP8 with a scale for each tensor, row or block, as stored or as quantized while loading."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.kernels.quantized import Float8, Layout
from aioinfer.quantization.format import (
    SCALES,
    Cut,
    Format,
    Piece,
    StoredMatrix,
    Upload,
    one_of,
    window,
)

_FLOAT8 = torch.float8_e4m3fn
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # both multiply, despite the name


class Fp8(Format, frozen=True, kw_only=True):
    block_rows: int = 1
    """The number of outputs that share a stored scale."""

    @property
    def layout(self) -> Layout:
        return Layout("float8", self.group)

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        usual = "weight_scale_inv" if self.group else "weight_scale"
        scales = next((x for x in _SCALE_NAMES if matrix.key(x) in stored), usual)
        if stored and matrix.key(scales) not in stored:
            return {}
        grid = (-(-matrix.outputs // self.block_rows), self.group_count(matrix.inputs))
        # ModelOpt leaves a dimension of 1 after each of the grid's.
        others = [(matrix.outputs,)] if self.group is None else [(grid[0], 1, grid[1], 1)]
        return {
            "weight": one_of(("F8_E4M3",), (matrix.outputs, matrix.inputs)),
            scales: one_of((*SCALES, "F8_E8M0", "U8"), grid, *others, (), (1,), (1, 1)),
        }

    def load(self, pieces: Sequence[Piece], cut: Cut, upload: Upload) -> Float8:
        runs = self.runs(cut)
        values = []
        scales = []
        for _, tensors, rows in pieces:
            values.append(
                upload(tensors["weight"][window(rows), window(cut.columns)].view(torch.uint8))
            )
            grid = next(tensors[name] for name in _SCALE_NAMES if name in tensors)
            if grid.dtype == torch.uint8:  # MXFP8's exponents of two, stored as plain bytes
                grid = grid.view(torch.float8_e8m0fnu)
            grid = grid.float()
            if grid.numel() == 1:
                scales.append(grid.reshape(1, 1).expand(len(rows), len(runs)))
            else:
                blocks = torch.arange(rows.start, rows.stop, rows.step) // self.block_rows
                scales.append(grid.view(len(grid), -1)[blocks[:, None], runs])
        return Float8(torch.cat(values).view(_FLOAT8), upload(torch.cat(scales)))

    def imitate(self, weight: Tensor, cut: Cut) -> Float8:
        rounded = to_float8(weight)
        return Float8(rounded.values, rounded.scales.repeat(1, len(self.runs(cut))))

    def nbytes(self, rows: int, cut: Cut) -> int:
        return rows * (len(cut.columns) + 4 * len(cut.columns) // self.run_length(cut))


MXFP8 = Fp8(group=32)


class OnlineFp8(Fp8, frozen=True, kw_only=True):
    """`-q fp8`: a 16-bit checkpoint, rounded while it loads."""

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        return matrix.unquantized()

    def load(self, pieces: Sequence[Piece], cut: Cut, upload: Upload) -> Float8:
        parts = (each.tensors["weight"][window(each.rows), window(cut.columns)] for each in pieces)
        return to_float8(torch.cat([*map(upload, parts)]))


def to_float8(weight: Tensor) -> Float8:
    """Quantize a matrix with one scale for each row."""
    weight = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    scales = (weight.abs().amax(1, keepdim=True) / torch.finfo(_FLOAT8).max).clamp_(min=1e-30)
    return Float8(weight.div_(scales).to(_FLOAT8), scales)
