"""Turns a quantization_config, or `-q fp8`, into a `Quantization`, and refuses the other kinds."""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from aioinfer.checkpoint.families import UnsupportedError, without_prefix
from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.patterns import PatternError, look_up
from aioinfer.checkpoint.spec import ModelSpec, Quantization
from aioinfer.config import Count
from aioinfer.errors import ConfigError

# `quantization` is MLX's name for it, and `compression_config` compressed-tensors' former one.
_KEYS = ("quantization_config", "compression_config", "quantization")
_FLAGS = {"awq_marlin": ("awq",), "gptq_marlin": ("gptq",), "moe_wna16": ("awq", "gptq")}
"""vLLM's names for its kernels, and the methods that each of them reads."""
_STACKED = re.compile(r"(?<=\.)[qkv](?=_proj$)|(?<=\.)(gate|up)(?=_proj$)|(?<=\.experts\.)\d+")
_GroupSize = Annotated[int, Meta(ge=-1)]


class _Method(Struct):
    quant_method: str = "(unnamed)"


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


class _Stated(NamedTuple):
    quantization: Quantization
    skip: list[str]
    only: list[str] | None = None


def with_quantization(
    spec: ModelSpec, settings: dict[str, Any], flag: str | None, source: str
) -> ModelSpec:
    """`settings` is the content of a config.json, which `source` names."""
    stated = next(filter(None, map(settings.get, _KEYS)), None)
    if stated is None and flag is None:
        return spec
    try:
        if spec.encoder is not None or spec.naming.transposed:
            raise UnsupportedError("encoders and GPT-2 are not served quantized")
        if stated is None:
            if flag != "fp8":
                raise UnsupportedError(
                    f"it has no quantization_config, and --quantization {flag} needs a checkpoint "
                    "in that format. Only fp8 quantizes while loading"
                )
            return replace(spec, quantization=Quantization(kind="float8"))
        return replace(spec, quantization=_read(stated, spec, flag))
    except (UnsupportedError, PatternError) as error:
        raise ConfigError(f"{source} cannot be served: {one_line(error)}.") from error
    except msgspec.ValidationError as error:
        raise ConfigError(f"The quantization_config in {source} is wrong: {error}.") from error


def check_stacks(matrices: Collection[str], skipped: Collection[str]) -> None:
    """Matrices that are multiplied as one must all be quantized, or none."""
    firsts: dict[str, str] = {}
    for name in matrices:
        first = firsts.setdefault(_STACKED.sub("", name), name)
        if (first in skipped) != (name in skipped):
            raise UnsupportedError(
                f"only one of {first} and {name} is quantized, and they are multiplied as one"
            )


def _read(stated: Any, spec: ModelSpec, flag: str | None) -> Quantization:
    method = msgspec.convert(stated, _Method).quant_method.lower()
    if method not in _READERS:
        raise UnsupportedError(
            f"it is quantized with {method}, and the known methods are {', '.join(_READERS)}"
        )
    if flag is not None and method not in _FLAGS.get(flag, (flag,)):
        raise UnsupportedError(
            f"it is quantized with {method}, not with --quantization {flag}. Leave the flag out"
        )
    quantization, skip, only = _READERS[method](stated)
    matrices = spec.matrices()
    skipped = _listed(spec, matrices, skip)
    if only is not None:
        skipped |= matrices.keys() - _listed(spec, matrices, only)
    check_stacks(matrices, skipped)
    if quantization.kind == "int4":
        for name, (outputs, inputs, _) in matrices.items():
            if name not in skipped and (outputs % 8 or inputs % 8):
                raise UnsupportedError(
                    f"{name} is {outputs} by {inputs}, and 4-bit matrices need multiples of 8"
                )
    return replace(quantization, skipped=frozenset(skipped))


def _fp8(stated: Any) -> _Stated:
    config = msgspec.convert(stated, _Fp8)
    _require("fmt", config.fmt, "e4m3")
    _require("scale_fmt", config.scale_fmt or "float", "float")
    rows, group = config.weight_block_size or (1, None)
    return _Stated(
        Quantization(kind="float8", storage="fp8", group=group, block_rows=rows),
        skip=(config.ignored_layers or []) + (config.modules_to_not_convert or []),
    )


def _awq(stated: Any) -> _Stated:
    config = msgspec.convert(stated, _Awq)
    _require("bits", config.bits, 4)
    _require("version", (config.version or config.format or "gemm").lower(), "gemm")
    _require("zero_point", config.zero_point, True)
    return _Stated(
        Quantization(kind="int4", storage="awq", group=_group(config.group_size)),
        skip=config.modules_to_not_convert or [],
    )


def _gptq(stated: Any) -> _Stated:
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
    return _Stated(quantization, skip, [name for run in blocks for name in run] if blocks else None)


def _compressed_tensors(stated: Any) -> _Stated:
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
    return _Stated(found.pop(), config.ignore or [], None if "Linear" in targets else targets)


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


_READERS: dict[str, Callable[[Any], _Stated]] = {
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


def _listed(spec: ModelSpec, matrices: Collection[str], entries: list[str]) -> set[str]:
    """An entry is `re:` and a pattern, or else whole words from anywhere in a module's name."""
    if not entries:
        return set()
    stored = {name: spec.naming.of(name) for name in matrices}
    patterns = {f"(?:{entry[3:]}).*": True for entry in entries if entry.startswith("re:")}
    matched = look_up(patterns, {f"model.{name}" for name in stored.values()}, False)
    phrases = {without_prefix(entry).strip(".") for entry in entries}
    return {
        ours
        for ours, theirs in stored.items()
        if matched[f"model.{theirs}"] or phrases & _phrases(theirs)
    }


def _phrases(name: str) -> set[str]:
    words = name.split(".")
    return {".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
