"""AutoAWQ's GEMM layout, which packs eight outputs in a word."""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.quantization.format import (
    HEAD,
    SCALES,
    Piece,
    Stated,
    StoredMatrix,
    Upload,
    one_of,
    require,
    window,
)
from aioinfer.quantization.int4 import GroupSize, Int4Format, group_of


class _Config(Struct):
    bits: int = 4
    group_size: GroupSize = 128
    version: str | None = None
    format: str | None = None
    zero_point: bool = True
    lm_head: bool = False
    modules_to_not_convert: list[str] | None = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    require("bits", config.bits, 4)
    require("version", (config.version or config.format or "gemm").lower(), "gemm")
    require("zero_point", config.zero_point, True)
    format = Awq(group=group_of(config.group_size))
    named = [(format, [HEAD])] if config.lm_head else []
    return Stated(format, config.modules_to_not_convert or [], named=named)


class Awq(Int4Format, frozen=True, kw_only=True):
    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored:
            return {}
        groups = self.group_count(matrix.inputs)
        return {
            "qweight": one_of(("I32",), (matrix.inputs, matrix.outputs // 8)),
            "scales": one_of(SCALES, (groups, matrix.outputs)),
            "qzeros": one_of(("I32",), (groups, matrix.outputs // 8)),
        }

    def read(self, piece: Piece, columns: range, upload: Upload) -> tuple[Tensor, Tensor, Tensor]:
        _, tensors, rows = piece
        return (
            self.unpack(tensors["qweight"][window(columns)], rows, upload).T,
            self.unpack(tensors["qzeros"], rows, upload).T,
            upload(tensors["scales"][:, window(rows)]).T,
        )

    def in_order(self, nibbles: Tensor) -> Tensor:
        """An AWQ word holds its four even outputs before its four odd ones."""
        return nibbles.view(-1, 2, 4).mT
