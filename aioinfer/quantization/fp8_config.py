"""The `fp8`, `mxfp8` and `fbgemm_fp8` methods. An `fp8` checkpoint's experts may be in FP4."""

from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.config.fields import Count
from aioinfer.quantization import modelopt
from aioinfer.quantization.format import Stated, require
from aioinfer.quantization.fp4 import MXFP4_GROUP
from aioinfer.quantization.fp8 import MXFP8, Fp8

_FP4_NAMES = ("fp4", "mxfp4")


class _Config(Struct):
    fmt: str = "e4m3"
    scale_fmt: str | None = None
    weight_block_size: tuple[Count, Count] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    expert_dtype: str | None = None
    store_dtype: str | None = None
    """Another name for `expert_dtype`."""
    quantized_layers: dict[str, modelopt.Algorithm] = {}
    """The modules that ModelOpt has quantized again, in an FP8 checkpoint."""


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    experts = config.store_dtype or config.expert_dtype or "fp8"
    require("fmt", config.fmt, "e4m3", "float8_e4m3fn")
    require("scale_fmt", config.scale_fmt or "float", "float", "ue8m0")
    require("expert_dtype", experts, "fp8", *_FP4_NAMES)
    rows, group = config.weight_block_size or (1, None)
    skip = (config.ignored_layers or []) + (config.modules_to_not_convert or [])
    named = modelopt.by_format(config.quantized_layers)
    if experts in _FP4_NAMES:
        named.append((modelopt.ModelOptFp4(group=MXFP4_GROUP), ["experts"]))
    return Stated(Fp8(group=group, block_rows=rows), skip, named=named)


def parse_mxfp8(settings: Any) -> Stated:
    return parse(settings)._replace(format=MXFP8)
