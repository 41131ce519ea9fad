"""Turns a quantization_config, or `-q fp8`, into a `Quantization`, and refuses the other kinds."""

import re
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from aioinfer.checkpoint.families import UnsupportedError, without_prefix
from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.patterns import PatternError, look_up
from aioinfer.checkpoint.quantization.methods import READERS
from aioinfer.checkpoint.spec import ModelSpec, Quantization
from aioinfer.errors import ConfigError

# `quantization` is MLX's name for it, and `compression_config` compressed-tensors' former one.
_KEYS = ("quantization_config", "compression_config", "quantization")
_FLAGS = {"awq_marlin": ("awq",), "gptq_marlin": ("gptq",), "moe_wna16": ("awq", "gptq")}
"""vLLM's names for its kernels, and the methods that each of them reads."""
_STACKED = re.compile(r"(?<=\.)[qkv](?=_proj$)|(?<=\.)(gate|up)(?=_proj$)|(?<=\.experts\.)\d+")


class _Method(Struct):
    quant_method: str = "(unnamed)"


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
    if method not in READERS:
        raise UnsupportedError(
            f"it is quantized with {method}, and the known methods are {', '.join(READERS)}"
        )
    if flag is not None and method not in _FLAGS.get(flag, (flag,)):
        raise UnsupportedError(
            f"it is quantized with {method}, not with --quantization {flag}. Leave the flag out"
        )
    quantization, skip, only = READERS[method](stated)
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
