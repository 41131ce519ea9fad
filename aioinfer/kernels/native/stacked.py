"""Describes a quantized weight, or a stack of experts, to stacked.c."""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from aioinfer.kernels.native.binding import struct
from aioinfer.kernels.quantized import RUN, Float8, Int4, Weight

_Kind = IntEnum("_Kind", "FLOAT32 BFLOAT16 FLOAT8 INT4 FLOAT4 SMALL_INT4 SMALL_FLOAT4", start=0)
_DENSE = {torch.float32: _Kind.FLOAT32, torch.bfloat16: _Kind.BFLOAT16}
_SCALE_TYPES = [torch.float32, torch.bfloat16, torch.float16]


def describe(weight: Weight) -> tuple[object, int, int] | None:
    """A weight's C struct, outputs and columns. None if C cannot handle its group size."""
    scales = zeros = order = row_scales = byte_scales = None
    scale_type = 0
    if isinstance(weight, Tensor):
        rows = weight
        kind = _DENSE[weight.dtype]
        columns = weight.shape[-1]
        groups = 1
    elif isinstance(weight, Float8):
        rows = weight.values
        kind = _Kind.FLOAT8
        scales = weight.scales
        columns = rows.shape[-1]
        groups = scales.shape[-1]
    elif isinstance(weight, Int4):
        rows = weight.words
        scales = weight.scales
        zeros = weight.zeros
        order = weight.order
        columns = weight.columns
        groups = scales.shape[-2]
        kind = _Kind.SMALL_INT4 if groups > 1 and columns // groups % RUN else _Kind.INT4
        scale_type = _SCALE_TYPES.index(scales.dtype)
    else:
        rows = weight.words
        scales = weight.scales
        row_scales = weight.row_scales
        columns = weight.columns
        groups = weight.columns // weight.group
        kind = _Kind.SMALL_FLOAT4 if weight.group % RUN else _Kind.FLOAT4
        byte_scales = _values_of(
            torch.float8_e8m0fnu if row_scales is None else torch.float8_e4m3fn
        )
    if groups > 1 and columns // groups % (4 if kind == _Kind.FLOAT8 else 8):
        return None
    *experts, outputs, width = rows.shape
    plan = struct(
        "stack", rows, scales, zeros, order, row_scales, byte_scales,
        kind, *experts or [1], outputs, columns, width * rows.dtype.itemsize, groups, scale_type,
    )  # fmt: skip
    return plan, outputs, columns


@cache
def _values_of(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()
