"""llm-compressor's schemes. Its FP8 is stored as any other is, and its W4A16 in its own way."""

from collections.abc import Container
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.config import Count
from aioinfer.errors import UnsupportedError
from aioinfer.quantization.format import (
    SCALES,
    Format,
    Piece,
    Stated,
    StoredMatrix,
    Upload,
    one_of,
    require,
    window,
)
from aioinfer.quantization.fp8 import Fp8
from aioinfer.quantization.int4 import MIDDLE, GroupSize, Int4Format, group_of


class _Numbers(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None


class _Scheme(Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _Config(Struct):
    format: str = "dense"
    config_groups: dict[str, _Scheme] = {}
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    sparsity = config.sparsity_config or _Sparsity()
    require("the format of sparsity_config", sparsity.format, "dense")
    if config.transform_config:
        raise UnsupportedError("its quantized weights need the rotations of a transform_config")
    schemes = config.config_groups.values()
    found = {_format_of(scheme, scheme.format or config.format) for scheme in schemes}
    if len(found) != 1:
        raise UnsupportedError(
            f"its config_groups quantize weights in {len(found)} ways, and one is supported"
        )
    targets = [target for scheme in schemes for target in scheme.targets]
    return Stated(found.pop(), config.ignore or [], None if "Linear" in targets else targets)


def _format_of(scheme: _Scheme, layout: str) -> Format:
    weights, inputs = scheme.weights, scheme.input_activations
    name = " with ".join(
        f"{numbers.type}{numbers.num_bits} {what}"
        for what, numbers in (("weights", weights), ("activations", inputs))
        if numbers is not None
    )
    known = ("float8 weights", "float8 weights with float8 activations", "int4 weights")
    if weights is None or name not in known:
        raise UnsupportedError(
            f"it is quantized to {name or 'nothing'}, and of compressed-tensors' schemes only FP8 "
            "and W4A16 are supported"
        )
    group = group_of(weights.group_size)
    strategy = weights.strategy or ("group" if group else "channel")
    if weights.type == "int":
        require("format", layout, "pack-quantized")
        require("strategy", strategy, "group", "channel")
        act_order = weights.actorder in ("group", "dynamic", True) and group is not None
        return PackQuantized(group=group, symmetric=weights.symmetric, act_order=act_order)
    require("format", layout, "float-quantized", "naive-quantized")
    require("strategy", strategy, "tensor", "channel", "block")
    require("symmetric", weights.symmetric, True)
    rows, group = weights.block_structure or (1, None)
    return Fp8(group=group, block_rows=rows)


class PackQuantized(Int4Format, frozen=True, kw_only=True):
    """Its codes and zero points are signed, and both are stored plus 8."""

    symmetric: bool = False
    """No zero points are stored, since all are 8."""

    ORDER: ClassVar[str] = "weight_g_idx"

    def tensors(self, matrix: StoredMatrix, stored: Container[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored:
            return {}
        groups = self.group_count(matrix.inputs)
        tensors = {
            "weight_packed": one_of(("I32",), (matrix.outputs, matrix.inputs // 8)),
            "weight_scale": one_of(SCALES, (matrix.outputs, groups)),
        }
        if not self.symmetric:
            tensors["weight_zero_point"] = one_of(("I32",), (matrix.outputs // 8, groups))
        if self.act_order:
            tensors[self.ORDER] = one_of(("I32", "I64"), (matrix.inputs,))
        return tensors

    def read(self, piece: Piece, columns: range, upload: Upload) -> tuple[Tensor, Tensor, Tensor]:
        _, tensors, rows = piece
        codes = self.unpack(tensors["weight_packed"][window(rows)], columns, upload)
        scales = upload(tensors["weight_scale"][window(rows)])
        if self.symmetric:
            return codes, codes.new_full(scales.shape, MIDDLE), scales
        return codes, self.unpack(tensors["weight_zero_point"].T, rows, upload).T, scales
