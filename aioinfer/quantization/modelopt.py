"""NVIDIA's Model Optimizer: FP8, MXFP8, NVFP4 and MXFP4, or a mixture, layer by layer.

Older checkpoints state their quantization only in hf_quant_config.json, under other keys.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.quantization.format import HEAD, Format, Stated, StoredMatrix, require
from aioinfer.quantization.fp4 import MXFP4_GROUP, NVFP4_GROUP, Fp4Format
from aioinfer.quantization.fp8 import MXFP8, Fp8

# Each tuple's algorithms store weights alike. Only plain NVFP4 has its activations rounded here.
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_BLOCK_FP8 = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")


class Algorithm(Struct):
    quant_algo: str | None = None
    group_size: Count | None = None


class _Config(Algorithm):
    quantization: "_Config | None" = None
    """The key under which hf_quant_config.json nests all its settings."""
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, Algorithm] = {}


def from_sidecar(settings: dict[str, Any]) -> dict[str, Any] | None:
    """hf_quant_config.json as a quantization_config. None if only the KV cache is quantized."""
    inner = settings.get("quantization")
    if isinstance(inner, dict) and inner.get("quant_algo") is None:
        return None
    return settings | {"quant_method": "modelopt"}


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    config = config.quantization or config
    skip = (config.exclude_modules or []) + (config.ignore or [])
    if config.quant_algo is None:  # only the KV cache is quantized
        return Stated(Fp8(), only=[])
    if config.quant_algo != "MIXED_PRECISION":
        format = _format_of(config)
        return Stated(format, skip, named=[(format, [HEAD])])
    if not (named := by_format(config.quantized_layers)):
        raise UnsupportedError("it is of mixed precision, and lists no quantized_layers")
    return Stated(named[0][0], skip, only=[], named=named)


def by_format(layers: dict[str, Algorithm]) -> list[tuple[Format, list[str]]]:
    names = defaultdict(list)
    for name, algorithm in layers.items():
        names[_format_of(algorithm)].append(name)
    return [*names.items()]


def _format_of(algorithm: Algorithm) -> Format:
    name = algorithm.quant_algo
    size = algorithm.group_size
    require("quant_algo", name, *_FP8, *_BLOCK_FP8, "MXFP8", *_NVFP4, *_MXFP4)
    if name in _FP8:
        return Fp8()
    if name in _BLOCK_FP8:
        return Fp8(group=size or 128, block_rows=size or 128)
    if name == "MXFP8":
        return MXFP8
    group: Literal[16, 32] = NVFP4_GROUP if name in _NVFP4 else MXFP4_GROUP
    format = ModelOptFp4(group=group, float4_inputs=name == "NVFP4")
    require(f"the group_size of {name}", size or format.group, format.group)
    return format


class ModelOptFp4(Fp4Format, frozen=True, kw_only=True):
    INPUT_SCALE: ClassVar[str] = "input_scale"

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored and matrix.key("weight_scale") not in stored:
            return {}
        tensors = self.stored_as(matrix, "weight", "weight_scale", "weight_scale_2")
        return tensors | self.input_scale_of(matrix, stored)

    def read(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight"], tensors["weight_scale"]

    def global_scale(self, tensors: dict[str, Tensor], of_inputs: bool = False) -> Tensor:
        return tensors[self.INPUT_SCALE if of_inputs else "weight_scale_2"].float()
