"""The quantization_config of each library that is known, and the settings of it that are served."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.families import UnsupportedError
from aioinfer.checkpoint.spec import Quantization
from aioinfer.config import Count

_GroupSize = Annotated[int, Meta(ge=-1)]


class _Fp8(Struct):
    fmt: str = "e4m3"
    scale_fmt: str | None = None
    weight_block_size: tuple[Count, Count] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


class _Awq(Struct):
    bits: int = 4
    group_size: _GroupSize = 128
    version: str | None = None
    format: str | None = None
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


class _Gptq(Struct):
    bits: int
    group_size: _GroupSize = 128
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    dynamic: dict[str, Any] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


class _Numbers(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None


class _Scheme(Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _Compressed(Struct):
    format: str = "dense"
    config_groups: dict[str, _Scheme] = {}
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


class Stated(NamedTuple):
    quantization: Quantization
    skip: list[str]
    """The modules that are not quantized, as the config spells them."""
    only: list[str] | None = None
    """If it lists those that are, no others are."""


def _fp8(stated: Any) -> Stated:
    config = msgspec.convert(stated, _Fp8)
    _require("fmt", config.fmt, "e4m3")
    _require("scale_fmt", config.scale_fmt or "float", "float")
    rows, group = config.weight_block_size or (1, None)
    return Stated(
        Quantization(kind="float8", storage="fp8", group=group, block_rows=rows),
        skip=(config.ignored_layers or []) + (config.modules_to_not_convert or []),
    )


def _awq(stated: Any) -> Stated:
    config = msgspec.convert(stated, _Awq)
    _require("bits", config.bits, 4)
    _require("version", (config.version or config.format or "gemm").lower(), "gemm")
    _require("zero_point", config.zero_point, True)
    return Stated(
        Quantization(kind="int4", storage="awq", group=_group(config.group_size)),
        skip=config.modules_to_not_convert or [],
    )


def _gptq(stated: Any) -> Stated:
    config = msgspec.convert(stated, _Gptq)
    layout = config.checkpoint_format or config.format or "gptq"
    _require("bits", config.bits, 4)
    _require("checkpoint_format", layout, "gptq", "gptq_v2")
    _require("is_marlin_format", config.is_marlin_format, False)
    _require("pack_dtype", config.pack_dtype, "int32")
    _require("lm_head", config.lm_head, False)
    skip = []
    for pattern, changes in (config.dynamic or {}).items():
        if pattern.startswith("-:"):
            skip.append(f"re:{pattern[2:]}")
            continue
        for key, value in msgspec.convert(changes, dict[str, Any]).items():
            if key in ("bits", "group_size", "desc_act"):
                _require(f"{key} for {pattern!r}", value, getattr(config, key))
    group, blocks = _group(config.group_size), config.modules_in_block_to_quantize
    quantization = Quantization(
        kind="int4",
        storage="gptq" if layout == "gptq" else "gptq_v2",
        group=group,
        act_order=config.desc_act and not config.static_groups and group is not None,
    )
    return Stated(quantization, skip, [name for run in blocks for name in run] if blocks else None)


def _compressed_tensors(stated: Any) -> Stated:
    config = msgspec.convert(stated, _Compressed)
    _require(
        "the format of sparsity_config", (config.sparsity_config or _Sparsity()).format, "dense"
    )
    if config.transform_config:
        raise UnsupportedError("its quantized weights need the rotations of a transform_config")
    schemes = config.config_groups.values()
    found = {_scheme(scheme, scheme.format or config.format) for scheme in schemes}
    if len(found) != 1:
        raise UnsupportedError(
            f"its config_groups quantize weights in {len(found)} ways, and one is supported"
        )
    targets = [target for scheme in schemes for target in scheme.targets]
    return Stated(found.pop(), config.ignore or [], None if "Linear" in targets else targets)


def _scheme(scheme: _Scheme, layout: str) -> Quantization:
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
    group = _group(weights.group_size)
    strategy = weights.strategy or ("group" if group else "channel")
    if weights.type == "int":
        _require("format", layout, "pack-quantized")
        _require("strategy", strategy, "group", "channel")
        return Quantization(
            kind="int4",
            storage="pack-quantized",
            group=group,
            symmetric=weights.symmetric,
            act_order=weights.actorder in ("group", "dynamic", True) and group is not None,
        )
    _require("format", layout, "float-quantized", "naive-quantized")
    _require("strategy", strategy, "tensor", "channel", "block")
    _require("symmetric", weights.symmetric, True)
    rows, group = weights.block_structure or (1, None)
    return Quantization(kind="float8", storage="fp8", group=group, block_rows=rows)


READERS: dict[str, Callable[[Any], Stated]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}


def _require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedError(
            f"in its quantization_config, {setting} is {value!r}, and only "
            f"{' or '.join(map(repr, supported))} is supported"
        )


def _group(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size == 0 or size % 8:
        raise UnsupportedError(f"its group_size is {size}, and must be -1 or a multiple of 8")
    return size
