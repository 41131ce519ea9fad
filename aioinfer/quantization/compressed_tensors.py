"""llm-compressor's schemes. FP8 is stored as usual, and the 4-bit formats in their own ways."""

from collections.abc import Collection
from itertools import groupby
from operator import itemgetter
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
from aioinfer.quantization.fp8 import MXFP8, Fp8
from aioinfer.quantization.int4 import MIDDLE, GroupSize, Int4Format, group_of

_EVERY_LINEAR = "Linear"
_IN_WEIGHTS = ("weight_input", "weight_output")
"""The places of rotations that were multiplied into the weights, and leave nothing to compute."""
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


class _Transform(Struct):
    location: str


class _Transforms(Struct):
    apply: list[_Transform] = []


class _TransformConfig(Struct):
    config_groups: dict[str, _Transforms] = {}


class _Config(Struct):
    format: str = "dense"
    config_groups: dict[str, _Scheme] | None = None
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _TransformConfig | None = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    sparsity = config.sparsity_config or _Sparsity()
    require("the format of sparsity_config", sparsity.format, "dense")
    _refuse_online_rotations(config.transform_config or _TransformConfig())
    formats: dict[str, Format] = {}
    for scheme in (config.config_groups or {}).values():
        if scheme.weights is None:  # the group quantizes only activations or the KV cache
            continue
        format = _format_of(
            scheme.weights, scheme.input_activations, scheme.format or config.format
        )
        for target in scheme.targets:
            if formats.setdefault(target, format) != format:
                raise UnsupportedError(f"its config_groups quantize {target} in 2 ways")
    usual = formats.pop(_EVERY_LINEAR, None)
    # The library tries whole names first, then patterns in alphabetical order, and then classes.
    ordered = sorted(formats.items(), key=lambda item: (item[0].startswith("re:"), item[0]))
    named = [(format, [name for name, _ in run]) for format, run in groupby(ordered, itemgetter(1))]
    ignore = config.ignore or []
    if usual is None:
        return Stated(next(iter(formats.values()), Fp8()), ignore, [], named, exact=True)
    return Stated(usual, ignore, named=[*named, (usual, [HEAD])], exact=True)


def _refuse_online_rotations(config: _TransformConfig) -> None:
    for name, transforms in config.config_groups.items():
        for transform in transforms.apply:
            if transform.location not in _IN_WEIGHTS:
                raise UnsupportedError(
                    f"its transform_config applies the rotations {name!r} at run time, at the "
                    f"location {transform.location!r}"
                )


def _format_of(weights: _Numbers, inputs: _Numbers | None, layout: str) -> Format:
    """The weights alone decide. Activations may stay more precise than the scheme has them."""
    kind = f"{weights.type}{weights.num_bits}"
    if kind not in ("float8", "float4", "int4"):
        raise UnsupportedError(
            f"it is quantized to {kind} weights, and of compressed-tensors' schemes only FP8, "
            "MXFP8, 4-bit integers, NVFP4 and MXFP4 are supported"
        )
    if kind == "float4":
        require("format", layout, *_FP4_GROUPS)
        require("group_size", weights.group_size, _FP4_GROUPS[layout])
        require("symmetric", weights.symmetric, True)
        require("actorder", weights.actorder or "static", "static", "weight")
        is_nvfp4 = _FP4_GROUPS[layout] == NVFP4_GROUP
        float4_inputs = inputs is not None and (inputs.type, inputs.num_bits) == ("float", 4)
        return PackedFp4(group=_FP4_GROUPS[layout], float4_inputs=is_nvfp4 and float4_inputs)
    group = group_of(weights.group_size)
    strategy = weights.strategy or ("group" if group else "channel")
    if kind == "int4":
        require("format", layout, "pack-quantized")
        require("strategy", strategy, "group", "channel")
        act_order = weights.actorder in ("group", "dynamic", True) and group is not None
        return PackQuantized(group=group, symmetric=weights.symmetric, act_order=act_order)
    require("format", layout, "float-quantized", "naive-quantized", "mxfp8-quantized")
    require("strategy", strategy, "tensor", "channel", "group", "block")
    require("symmetric", weights.symmetric, True)
    if layout == "mxfp8-quantized":
        return MXFP8
    rows, group = weights.block_structure or (1, group)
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
            tensors["weight_zero_point"] = one_of(("I32",), (-(-matrix.outputs // 8), groups))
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
