"""Decides each matrix's format, from a quantization_config or from `-q fp8`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import msgspec
from msgspec import Struct

from aioinfer.checkpoint.patterns import look_up
from aioinfer.errors import UnsupportedError
from aioinfer.quantization import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from aioinfer.quantization.format import HEAD, Format, Stated, StoredMatrix

AnyFormat = (
    fp8.Fp8
    | fp8.OnlineFp8
    | awq.Awq
    | gptq.Gptq
    | compressed_tensors.PackQuantized
    | compressed_tensors.PackedFp4
    | modelopt.ModelOptFp4
    | mxfp4.Mxfp4
)

_METHODS: dict[str, Callable[[Any], Stated]] = {
    "fp8": fp8.parse,
    "awq": awq.parse,
    "gptq": gptq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "modelopt": modelopt.parse,
    "mxfp4": mxfp4.parse,
}
_ALIASES = {
    "awq_marlin": ("awq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
}
"""vLLM's names for its kernels, and the methods that each of them reads."""
# MLX calls the config `quantization`, and early compressed-tensors called it `compression_config`.
_KEYS = ("quantization_config", "compression_config", "quantization")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")

UNUSED_TENSORS = (
    *("*.input_scale", "*.input_global_scale", "*.input_zero_point", "*.activation_scale"),
    *("*.weight_shape", "*.[qkv]_scale", "*.kv_scale", "*.[qkv]_zero_point", "*.prob_scale"),
    "*_scale_ub",
)
"""Tensors stored beside quantized matrices that are mostly unread, since FP8 activations are scaled
dynamically.

NVFP4 reads its inputs' scales if it was calibrated for them.
Attention reads `k_scale` and `v_scale` where it has keys and values to scale.
"""


class _Method(Struct):
    quant_method: str = "(unnamed)"
    quant_algo: str | None = None

    @property
    def name(self) -> str:
        """Some of ModelOpt's versions name only their algorithm."""
        method = self.quant_method.lower()
        is_modelopt = method.startswith("modelopt") or (self.quant_algo and method not in _METHODS)
        return "modelopt" if is_modelopt else method


class QuantConfig(Struct, frozen=True):
    format: AnyFormat
    skipped: frozenset[str] = frozenset()
    """The matrices that config.json lists as unquantized. Expert 0 stands for all."""
    others: tuple[tuple[AnyFormat, frozenset[str]], ...] = ()
    """The matrices in each format other than `format`. Expert 0 stands for all."""
    head: AnyFormat | None = None

    def format_of(self, matrix: StoredMatrix, stored: Collection[str] | None) -> Format | None:
        """A matrix's format, or None. Known `stored` tensors overrule the config's lists."""
        name = as_first_expert(matrix.name)
        usual = self.head if name == HEAD else self.format
        format = next((other for other, names in self.others if name in names), usual)
        if format is None or stored is None:
            return None if name in self.skipped else format
        return format if format.tensors(matrix, stored) else None


def as_first_expert(name: str) -> str:
    """The name of expert 0's counterpart of an expert's tensor. Other names stay as they are."""
    return _EXPERT.sub("0", name)


def stated_in(settings: dict[str, Any]) -> Any:
    """What a config.json says of quantization, if anything. A multimodal one may say it inside."""
    text = settings.get("text_config")
    places = [settings, text] if isinstance(text, dict) else [settings]
    return next(filter(None, (place.get(key) for place in places for key in _KEYS)), None)


def read_quant_config(
    stated: Any,
    flag: str | None,
    matrices: Collection[StoredMatrix],
    tensor_name: Callable[[str], str],
) -> QuantConfig:
    """`tensor_name` is the family's map from a checkpoint's names to its layers' names."""
    if stated is None:
        if flag != "fp8":
            raise UnsupportedError(
                f"it has no quantization_config, and --quantization {flag} needs a checkpoint "
                "in that format. Only fp8 quantizes while loading"
            )
        return QuantConfig(fp8.OnlineFp8())
    method = msgspec.convert(stated, _Method).name
    if method not in _METHODS:
        raise UnsupportedError(
            f"it is quantized with {method}, and the known methods are {', '.join(_METHODS)}"
        )
    if flag is not None and method not in _ALIASES.get(flag, (flag,)):
        raise UnsupportedError(
            f"it is quantized with {method}, not with --quantization {flag}. Leave the flag out"
        )
    usual, skip, only, named = _METHODS[method](stated)
    names = {matrix.name for matrix in matrices}
    wanted = (names | {HEAD}) - _listed(names | {HEAD}, skip, tensor_name)
    formats = dict.fromkeys(
        wanted - {HEAD} if only is None else _listed(wanted - {HEAD}, only, tensor_name), usual
    )
    for format, entries in reversed(named):  # so that the first to name a module decides
        formats |= dict.fromkeys(_listed(wanted, entries, tensor_name), format)
    head = formats.pop(HEAD, None)
    others = defaultdict(set)
    for matrix in matrices:
        if matrix.name in formats:
            formats[matrix.name].check(matrix)
            others[cast(AnyFormat, formats[matrix.name])].add(matrix.name)
    return QuantConfig(
        format=cast(AnyFormat, usual),
        skipped=frozenset(names - formats.keys()),
        others=tuple((each, frozenset(own)) for each, own in others.items() if each != usual),
        head=cast(AnyFormat | None, head),
    )


def _listed(
    names: Collection[str], entries: Sequence[str], tensor_name: Callable[[str], str]
) -> set[str]:
    """The names that entries match. An entry is `re:` and a pattern, a glob, or a run of a name's
    dotted components."""
    patterns = {}
    phrases = set()
    for entry in entries:
        if entry.startswith("re:"):
            patterns[f"(?:{entry[3:]}).*"] = True
        elif "*" in entry:
            glob = ".*".join(map(re.escape, tensor_name(entry).split("*")))
            patterns[rf"^model\.{glob}(\..*)?"] = True
        else:
            phrases.add(tensor_name(entry).strip("."))
    matched = look_up(patterns, {f"model.{name}" for name in names}, False)
    return {name for name in names if matched[f"model.{name}"] or phrases & _phrases(name)}


def _phrases(name: str) -> set[str]:
    components = name.split(".")
    return {
        ".".join(components[start:end])
        for end in range(len(components) + 1)
        for start in range(end)
    }
