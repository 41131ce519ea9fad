"""llm-compressor's schemes. FP8 is stored as usual, and the 4-bit formats in their own ways."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.quantization.format import (
    HEAD,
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
from aioinfer.quantization.fp4 import MXFP4_GROUP, NVFP4_GROUP, Fp4Format
from aioinfer.quantization.fp8 import Fp8
from aioinfer.quantization.int4 import MIDDLE, GroupSize, Int4Format, group_of

_SCHEMES = (
    "int4 weights",
    "float8 weights",
    "float8 weights with float8 activations",
    "float4 weights",
    "float4 weights with float4 activations",
    "float4 weights with float8 activations",
)
_FP4_GROUPS: dict[str, Literal[16, 32]] = {
    "nvfp4-pack-quantized": NVFP4_GROUP,
    "mxfp4-pack-quantized": MXFP4_GROUP,
}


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
    everywhere = set()
    named = []
    for scheme in config.config_groups.values():
        format = _format_of(scheme, scheme.format or config.format)
        named.append((format, [target for target in scheme.targets if target != "Linear"]))
        if "Linear" in scheme.targets:
            everywhere.add(format)
    if len(everywhere) > 1 or not named:
        raise UnsupportedError(f"its config_groups quantize all layers in {len(everywhere)} ways")
    if not everywhere:
        return Stated(named[0][0], config.ignore or [], only=[], named=named)
    format = everywhere.pop()
    return Stated(format, config.ignore or [], named=[*named, (format, [HEAD])])


def _format_of(scheme: _Scheme, layout: str) -> Format:
    weights = scheme.weights
    inputs = scheme.input_activations
    name = " with ".join(
        f"{numbers.type}{numbers.num_bits} {what}"
        for what, numbers in (("weights", weights), ("activations", inputs))
        if numbers is not None
    )
    if weights is None or name not in _SCHEMES:
        raise UnsupportedError(
            f"it is quantized to {name or 'nothing'}, and of compressed-tensors' schemes only FP8, "
            "W4A16, NVFP4 and MXFP4 are supported"
        )
    if name.startswith("float4"):
        require("format", layout, *_FP4_GROUPS)
        require("group_size", weights.group_size, _FP4_GROUPS[layout])
        require("symmetric", weights.symmetric, True)
        require("actorder", weights.actorder or "static", "static", "weight")
        is_nvfp4 = _FP4_GROUPS[layout] == NVFP4_GROUP
        float4_inputs = is_nvfp4 and name.endswith("float4 activations")
        return PackedFp4(group=_FP4_GROUPS[layout], float4_inputs=float4_inputs)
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
    """W4A16. Codes and zero points are signed, and both are stored with 8 added."""

    symmetric: bool = False
    """No zero points are stored, since all are 8."""

    ORDER: ClassVar[str] = "weight_g_idx"

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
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


class PackedFp4(Fp4Format, frozen=True, kw_only=True):
    INPUT_SCALE: ClassVar[str] = "input_global_scale"

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored:
            return {}
        tensors = self.stored_as(matrix, "weight_packed", "weight_scale", "weight_global_scale")
        return tensors | self.input_scale_of(matrix, stored)

    def read(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight_packed"], tensors["weight_scale"]

    def global_scale(self, tensors: dict[str, Tensor], of_inputs: bool = False) -> Tensor:
        divisor = tensors[self.INPUT_SCALE if of_inputs else "weight_global_scale"]
        return divisor.float().reciprocal()
