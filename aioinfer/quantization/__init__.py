"""Decides each matrix's format, from a quantization_config or from `-q fp8`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, cast

import msgspec
from msgspec import Struct

from aioinfer.errors import UnsupportedError
from aioinfer.quantization import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    fp8_config,
    gptq,
    modelopt,
    mxfp4,
)
from aioinfer.quantization.format import HEAD, Format, Stated, StoredMatrix
from aioinfer.quantization.module_lists import listed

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
    "fp8": fp8_config.parse,
    "awq": awq.parse,
    "gptq": gptq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "modelopt": modelopt.parse,
    "mxfp4": mxfp4.parse,
    "mxfp8": fp8_config.parse_mxfp8,
    "fbgemm_fp8": fp8_config.parse,
    "auto-round": auto_round.parse,
}
_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), ("modelopt",)),
    "deepseek_v4_fp8": ("fp8",),
    "gpt_oss_mxfp4": ("mxfp4",),
    "inc": ("auto-round",),
    "moe_wna16": ("awq", "gptq"),
}
"""vLLM's names for its kernels, and the methods that each of them reads."""
# MLX calls the config `quantization`, and early compressed-tensors called it `compression_config`.
_KEYS = ("quantization_config", "compression_config", "quantization")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")

UNUSED_TENSORS = (
    *("*.input_scale", "*.input_global_scale", "*.input_zero_point", "*.activation_scale"),
    *("*.weight_shape", "*.[qkv]_scale", "*.kv_scale", "*.[qkv]_zero_point", "*.prob_scale"),
    *("*_scale_ub", "*_proj_shape", "*_proj_input*_scale", "*_proj_activation_scale"),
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
        method = self.quant_method.lower().removeprefix("intel/")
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
        if matrix.name == HEAD and self.head is None:
            return self.stored_format(matrix, stored)
        format = self._stated_format(matrix)
        if stored is None:
            return None if as_first_expert(matrix.name) in self.skipped else format
        return format if format.tensors(matrix, stored) else None

    def stored_format(self, matrix: StoredMatrix, stored: Collection[str] | None) -> Format | None:
        """The format of a matrix that is seldom quantized, if all of its tensors are `stored`."""
        if not stored:
            return None
        format = self._stated_format(matrix)
        suffixes = format.tensors(matrix, stored)
        has_scales = len(suffixes) > 1
        return format if has_scales and all(matrix.key(x) in stored for x in suffixes) else None

    def _stated_format(self, matrix: StoredMatrix) -> Format:
        if matrix.name == HEAD:
            return self.head or self.format
        if not self.others:
            return self.format
        # The lists were read before the experts were known to be stacked, or their gates fused.
        module, _, own = (name := as_first_expert(matrix.name)).rpartition(".")
        apart = f"{module}.0" if matrix.experts else module
        names = {name, f"{apart}.{own.replace('gate_up_', 'up_')}"}
        return next((other for other, own in self.others if names & own), self.format)


def as_first_expert(name: str) -> str:
    """The name of expert 0's counterpart of an expert's tensor. Other names stay as they are."""
    return _EXPERT.sub("0", name)


def stated_in(settings: dict[str, Any]) -> Any:
    """What a config.json says of quantization, if anything. A multimodal one may say it inside."""
    text = settings.get("text_config")
    places = [settings, text] if isinstance(text, dict) else [settings]
    stated = next(filter(None, (place.get(key) for place in places for key in _KEYS)), None)
    if isinstance(stated, dict) and settings.get("model_type") == "deepseek_v4":
        return {"expert_dtype": settings.get("expert_dtype", "fp4")} | stated
    return stated


def read_quant_config(
    stated: Any,
    flag: str | None,
    matrices: Collection[StoredMatrix],
    modules: Collection[str],
    tensor_name: Callable[[str], str],
) -> QuantConfig:
    """`modules` names the model's other matrices too, such as routers, which are kept dense.

    `tensor_name` is the family's map from a checkpoint's names to its layers' names.
    """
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
    usual, skip, only, named, exact = _METHODS[method](stated)
    find = partial(listed, tensor_name=tensor_name, exact=exact)
    quantizable = {matrix.name for matrix in matrices}
    names = {*quantizable, *modules, HEAD}
    wanted = names - find(names, skip)
    formats = dict.fromkeys((wanted if only is None else find(wanted, only)) - {HEAD}, usual)
    for format, entries in reversed(named):  # so that the first to name a module decides
        formats |= dict.fromkeys(find(wanted, entries), format)
    head = formats.pop(HEAD, None)
    if only == [] and formats:  # The config has no default, and its keys' order must not matter.
        counts = Counter(formats.values())
        usual = max(counts, key=lambda format: (counts[format], repr(format)))
    for matrix in matrices:
        if matrix.name in formats:
            formats[matrix.name].check(matrix)
    others = defaultdict(set)
    for name, format in sorted(formats.items()):  # sorted, since hosts compare their specs
        if format != usual:
            others[cast(AnyFormat, format)].add(name)
    return QuantConfig(
        format=cast(AnyFormat, usual),
        skipped=frozenset(quantizable - formats.keys()),
        others=tuple((format, frozenset(own)) for format, own in others.items()),
        head=cast(AnyFormat | None, head),
    )
