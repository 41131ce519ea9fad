"""Multiplies by a quantized weight or a stack of experts, in staged.c or in stacked.c."""

from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aioinfer.kernels.native.binding import CStruct, address
from aioinfer.kernels.quantized import RUN, Float8, Int4, Weight

_Kind = IntEnum("_Kind", "FLOAT32 BFLOAT16 FLOAT8 INT4 FLOAT4 SMALL_INT4 SMALL_FLOAT4", start=0)
_DENSE = {torch.float32: _Kind.FLOAT32, torch.bfloat16: _Kind.BFLOAT16}
_SCALE_TYPES = [torch.float32, torch.bfloat16, torch.float16]
_CHUNK = 128  # inputs that staged.c decodes at a time
_CHUNK_FLOATS = 80  # the size of its `struct chunk`
_SPARE_ROWS = 16  # AMX reads this many rows past the last token


class _Stack(NamedTuple):
    plan: CStruct
    kind: _Kind
    outputs: int
    columns: int
    groups: int


def multiply(
    c: Any, x: Tensor, weight: Weight, bias: Tensor | None, ids: Tensor | None, rounds_inputs: bool
) -> Tensor | None:
    """Row i of the result is expert `ids[i]`'s. None if C cannot handle the weight's group size."""
    if (stack := _describe(weight)) is None:
        return None
    x = x.contiguous()
    tokens, inputs = x.shape
    rows = tokens if ids is None else ids.shape[0]
    y = x.new_empty((rows, stack.outputs))
    if rounds_inputs and _can_stage(c, stack):
        kernel = c.multiply_staged
        scratch = x.new_empty((rows * -(-stack.columns // _CHUNK) + _SPARE_ROWS, _CHUNK_FLOATS))
    else:
        kernel = c.multiply_stack
        scratch = x.new_empty((rows, 3 * stack.columns // 2 + 16 * c.lanes))
    kernel(stack.plan, *map(address, (y, x, ids, bias, scratch)), rows, rows // tokens, inputs)
    return y


def _can_stage(c: Any, stack: _Stack) -> bool:
    """Whether the processor has the dot product for a weight, and its groups fit staged.c's."""
    is_4_bit = stack.kind >= _Kind.INT4
    if stack.kind == _Kind.FLOAT32 or not (c.has_vnni if is_4_bit else c.has_bfloat16):
        return False
    group = stack.columns // stack.groups
    small_groups = (16, 32, 64) if is_4_bit else (32, 64)
    return stack.groups == 1 or group % _CHUNK == 0 or group in small_groups


def _describe(weight: Weight) -> _Stack | None:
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
    plan = CStruct(
        "stack", rows, scales, zeros, order, row_scales, byte_scales,
        kind, *experts or [1], outputs, columns, width * rows.dtype.itemsize, groups, scale_type,
    )  # fmt: skip
    return _Stack(plan, kind, outputs, columns, groups)


@cache
def _values_of(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()
