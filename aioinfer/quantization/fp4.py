"""What the formats of 4-bit floats share: e2m1 codes, and a byte of scale for each small group.

MXFP4 has a power of two for every 32 inputs. NVFP4 has an e4m3 number for every 16, and a float32
for the whole matrix. Libraries differ only in what they call those tensors.
"""

import math
from collections.abc import Collection, Sequence
from typing import ClassVar, Final, Literal

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.quantized import RUN, Float4, Layout, pack_float4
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

MXFP4_GROUP: Final = 32
NVFP4_GROUP: Final = 16

_E8M0_256TH = 127 - 8  # the byte for 1 / 256
_E4M3_ONE = 0x38  # the byte for 1


class Fp4Format(Format, frozen=True, kw_only=True):
    group: Literal[16, 32]
    float4_inputs: bool = False
    """Whether the checkpoint is NVFP4 calibrated for 4-bit activations, and has their scale."""

    INPUT_SCALE: ClassVar[str]
    """The suffix of the tensor that holds the activations' scale."""

    @property
    def is_nvfp4(self) -> bool:
        return self.group == NVFP4_GROUP

    @property
    def layout(self) -> Layout:
        return Layout("nvfp4" if self.is_nvfp4 else "mxfp4", self.group, self.float4_inputs)

    @property
    def may_refuse(self) -> bool:
        return self.float4_inputs

    def read(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The packed codes [outputs, inputs / 2], low nibble first, and the groups' scales."""
        raise NotImplementedError

    def global_scale(self, tensors: dict[str, Tensor], of_inputs: bool = False) -> Tensor:
        """The per-tensor scale of an NVFP4 matrix, or with `of_inputs` of its activations."""
        raise NotImplementedError

    def stored_as(
        self, matrix: StoredMatrix, codes: str, scales: str, global_scale: str
    ) -> dict[str, TensorSpec]:
        """The specs of a matrix's weight tensors, given the suffixes that a library uses."""
        grid = (matrix.outputs, self.group_count(matrix.inputs))
        tensors = {codes: one_of(("U8", "I8"), (matrix.outputs, matrix.inputs // 2))}
        if not self.is_nvfp4:
            return tensors | {scales: one_of(("U8", "F8_E8M0"), grid)}
        return tensors | {
            scales: one_of(("F8_E4M3",), grid),
            global_scale: one_of(SCALES, (), (1,)),
        }

    def input_scale_of(
        self, matrix: StoredMatrix, stored: Collection[str]
    ) -> dict[str, TensorSpec]:
        """The spec of the input scale. Experts, and matrices without one, take 16-bit inputs."""
        is_stored = not stored or matrix.key(self.INPUT_SCALE) in stored
        if self.float4_inputs and not matrix.experts and is_stored:
            return {self.INPUT_SCALE: one_of(SCALES, (), (1,))}
        return {}

    def load(self, pieces: Sequence[Piece], cut: Cut, upload: Upload) -> Float4:
        columns = cut.columns
        runs = self.runs(cut)
        pairs = []
        scales = []
        row_scales = []
        for _, tensors, rows in pieces:
            packed, grid = self.read(tensors)
            own = packed[window(rows), columns.start // 2 : (columns.stop + 1) // 2]
            pairs.append(upload(own.view(torch.uint8)))
            scales.append(upload(grid.view(torch.uint8)[window(rows)].index_select(1, runs)))
            if self.is_nvfp4:  # Pieces may differ in their global scales, so each row gets one.
                row_scales.append(self.global_scale(tensors).reshape(1).expand(len(rows)))
        both = torch.cat(pairs)
        codes = torch.stack([both & 15, both >> 4], -1).flatten(1)
        return pack_float4(
            codes.narrow(1, columns.start % 2, len(columns)),
            torch.cat(scales),
            upload(torch.cat(row_scales)) if row_scales else None,
            None if cut.fixed_width else self._input_scale(pieces),
        )

    def _input_scale(self, pieces: Sequence[Piece]) -> float | None:
        """The pieces' input scale. None if their weight scales differ: a 4-bit product has one."""
        all_tensors = [piece.tensors for piece in pieces]
        if not self.float4_inputs or any(self.INPUT_SCALE not in each for each in all_tensors):
            return None
        if len({float(self.global_scale(each)) for each in all_tensors}) > 1:
            return None
        scales = [float(self.global_scale(each, of_inputs=True)) for each in all_tensors]
        return max(scales) if all(0 < scale < math.inf for scale in scales) else None

    def imitate(self, weight: Tensor, cut: Cut) -> Float4:
        codes = (weight * 400 + 8).clamp_(0, 15).to(torch.uint8)
        scale = _E4M3_ONE if self.is_nvfp4 else _E8M0_256TH
        scales = codes.new_full((len(codes), len(self.runs(cut))), scale)
        row_scales = weight.new_full((len(codes),), 1 / 256) if self.is_nvfp4 else None
        input_scale = 1 / 256 if self.float4_inputs and not cut.fixed_width else None
        return pack_float4(codes, scales, row_scales, input_scale)

    def nbytes(self, rows: int, cut: Cut) -> int:
        columns = len(cut.columns)
        code_words = -(-columns // RUN) * 4
        scale_words = -(-columns // self.run_length(cut) // 4)
        row_scale_words = 1 if self.is_nvfp4 else 0
        return rows * (code_words + scale_words + row_scale_words) * 4

    def check(self, matrix: StoredMatrix) -> None:
        if matrix.inputs % self.group:
            raise UnsupportedError(
                f"{matrix.name} has {matrix.inputs} inputs, and {self.layout.kind.upper()} needs "
                f"a multiple of {self.group}"
            )

    def run_length(self, cut: Cut) -> int:
        return math.gcd(super().run_length(cut), self.group)
