"""Intel's AutoRound, which stores its results in the layouts of GPTQ, AWQ or llm-compressor."""

import re
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.errors import UnsupportedError
from aioinfer.quantization.awq import Awq
from aioinfer.quantization.compressed_tensors import PackedFp4
from aioinfer.quantization.format import Format, Stated, require
from aioinfer.quantization.fp4 import MXFP4_GROUP, NVFP4_GROUP
from aioinfer.quantization.gptq import Gptq
from aioinfer.quantization.int4 import GroupSize, group_of

_GPTQ_V1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2")
_GPTQ_V2 = ("auto_round", "auto_round:exllamav2", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_LLM_COMPRESSOR = "auto_round:llm_compressor"
_PATTERN_SIGNS = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Scheme(Struct):
    bits: int | None = None
    group_size: GroupSize | None = None
    data_type: str | None = None


class _Config(_Scheme):
    packing_format: str | None = None
    backend: str = "auto"
    """Early versions name the packing here."""
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, _Scheme] | None = None
    rotation_config: Any = None
    spinquant_config: Any = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    if config.rotation_config or config.spinquant_config:
        raise UnsupportedError("its quantized weights need their inputs to be rotated")
    usual = _format_of(config, config)
    skip = []
    named = defaultdict(list)
    for name, scheme in (config.extra_config or {}).items():
        entry = f"re:.*(?:{name})" if _PATTERN_SIGNS.search(name) else name
        if (scheme.bits or 0) >= 16:
            skip.append(entry)
        else:
            named[_format_of(config, scheme, f" for {name!r}")].append(entry)
    blocks = config.block_name_to_quantize
    if isinstance(blocks, str):
        blocks = [block.strip() for block in blocks.split(",")]
    return Stated(usual, skip, blocks or None, [*named.items()])


def _format_of(config: _Config, scheme: _Scheme, place: str = "") -> Format:
    """A module's `scheme` states only what differs from the whole model's `config`."""
    early = config.backend if config.backend.startswith("auto_round") else _GPTQ_V1[0]
    packing = config.packing_format or early
    data_type = scheme.data_type or config.data_type or "int"
    size = scheme.group_size or config.group_size or 128
    require("packing_format", packing, *_GPTQ_V1, *_GPTQ_V2, *_AWQ, _LLM_COMPRESSOR)
    require(f"bits{place}", scheme.bits or config.bits, 4)
    if packing == _LLM_COMPRESSOR:
        require(f"data_type{place}", data_type, "nv_fp", "nv_fp4", "mx_fp", "mx_fp4")
        format = PackedFp4(group=NVFP4_GROUP if data_type.startswith("nv") else MXFP4_GROUP)
        require(f"group_size{place}", size, format.group)
        return format
    require(f"data_type{place}", data_type, "int")
    if packing in _AWQ:
        return Awq(group=group_of(size))
    return Gptq(group=group_of(size), v2=packing in _GPTQ_V2)
