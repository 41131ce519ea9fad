"""Which format each matrix has, from a quantization_config or `-q fp8`. A format is one module."""

from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, cast

import msgspec
from msgspec import Struct

from aioinfer.checkpoint.patterns import look_up
from aioinfer.checkpoint.tensors import without_prefix
from aioinfer.errors import UnsupportedError
from aioinfer.quantization import awq, compressed_tensors, fp8, gptq
from aioinfer.quantization.format import Format, Stated, StoredMatrix

AnyFormat = fp8.Fp8 | fp8.OnlineFp8 | awq.Awq | gptq.Gptq | compressed_tensors.PackQuantized

_METHODS: dict[str, Callable[[Any], Stated]] = {
    "fp8": fp8.parse,
    "awq": awq.parse,
    "gptq": gptq.parse,
    "compressed-tensors": compressed_tensors.parse,
}
_FLAGS = {"awq_marlin": ("awq",), "gptq_marlin": ("gptq",), "moe_wna16": ("awq", "gptq")}
"""vLLM's names for its kernels, and the methods that each of them reads."""
# `quantization` is MLX's name for it, and `compression_config` compressed-tensors' former one.
_KEYS = ("quantization_config", "compression_config", "quantization")

UNUSED_TENSORS = ("*.input_scale", "*.input_zero_point", "*.weight_shape", "*_scale_ub")
"""Stored beside quantized matrices, and of no use: activations are scaled as they come."""


class _Method(Struct):
    quant_method: str = "(unnamed)"


class QuantConfig(Struct, frozen=True):
    format: AnyFormat
    skipped: frozenset[str] = frozenset()
    """The matrices that config.json lists as unquantized."""

    def format_of(self, matrix: StoredMatrix, stored: Container[str] | None) -> Format | None:
        """None if it is unquantized. Once the `stored` tensors are known, they overrule lists."""
        if stored is None:
            return None if matrix.name in self.skipped else self.format
        return self.format if self.format.tensors(matrix, stored) else None


def stated_in(settings: dict[str, Any]) -> Any:
    """What a config.json says of quantization, if anything. A multimodal one may say it inside."""
    text = settings.get("text_config")
    places = [settings, text] if isinstance(text, dict) else [settings]
    return next(filter(None, (place.get(key) for place in places for key in _KEYS)), None)


def read_quant_config(
    stated: Any, flag: str | None, matrices: Collection[StoredMatrix]
) -> QuantConfig:
    if stated is None:
        if flag != "fp8":
            raise UnsupportedError(
                f"it has no quantization_config, and --quantization {flag} needs a checkpoint "
                "in that format. Only fp8 quantizes while loading"
            )
        return QuantConfig(fp8.OnlineFp8())
    method = msgspec.convert(stated, _Method).quant_method.lower()
    if method not in _METHODS:
        raise UnsupportedError(
            f"it is quantized with {method}, and the known methods are {', '.join(_METHODS)}"
        )
    if flag is not None and method not in _FLAGS.get(flag, (flag,)):
        raise UnsupportedError(
            f"it is quantized with {method}, not with --quantization {flag}. Leave the flag out"
        )
    format, skip, only = _METHODS[method](stated)
    names = {matrix.name for matrix in matrices}
    skipped = _listed(names, skip)
    if only is not None:
        skipped |= names - _listed(names, only)
    for matrix in matrices:
        if matrix.name not in skipped:
            format.check(matrix)
    return QuantConfig(cast(AnyFormat, format), frozenset(skipped))


def _listed(names: Collection[str], entries: Sequence[str]) -> set[str]:
    """An entry is `re:` and a pattern, or else whole words from anywhere in a module's name."""
    if not entries:
        return set()
    patterns = {f"(?:{entry[3:]}).*": True for entry in entries if entry.startswith("re:")}
    matched = look_up(patterns, {f"model.{name}" for name in names}, False)
    phrases = {without_prefix(entry).strip(".") for entry in entries}
    return {name for name in names if matched[f"model.{name}"] or phrases & _phrases(name)}


def _phrases(name: str) -> set[str]:
    words = name.split(".")
    return {".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
