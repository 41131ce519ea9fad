"""Plans and launches products with quantized weights, and with a stack of experts in any format.

With few tokens, the inputs are split among programs (split-K), so that every SM reads weights. A
second launch sums their float32 results in a fixed order.
"""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.quantized import Float8, Int4, Weight
from aioinfer.kernels.triton import cublas
from aioinfer.kernels.triton.activations import (
    FLOAT8_GROUP,
    reorder,
    round_groups_to_float8,
    round_to_float8,
)
from aioinfer.kernels.triton.decoding import Operands, operands_of
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.pointwise import activate
from aioinfer.kernels.triton.product import multiply_tiles
from aioinfer.kernels.triton.routing import Pairs
from aioinfer.kernels.triton.tiling import Gpu, gpu_of
from aioinfer.specs.mlp import Activation

_FEW_ROWS = 64  # up to this many rows, a product is bound by reading the weights
_MAX_SPLITS = 16
_MIN_INPUTS = 512  # the fewest inputs in a split
_SUM_TILE = 512


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


class _Inputs(NamedTuple):
    """A product's inputs. In FP8, they have either `row_scales` or `group_scales`."""

    values: Tensor
    dtype: torch.dtype
    """The result's dtype, which is usually the activations' before any quantization."""
    row_scales: Tensor | None = None
    group_scales: Tensor | None = None


def multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A quantized weight's large steps go to cuBLAS."""
    if not isinstance(weight, Tensor) and cublas.suits(x, weight, gpu_of(x.device)):
        return cublas.multiply(_in_order(x, weight, None), weight, bias)
    return multiply_without_cublas(x, weight, bias)


def multiply_without_cublas(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return _multiply(_prepared(x, weight, None, len(x)), weight, bias, None, len(x))


def multiply_invariant(
    x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """A row's result does not depend on the other rows. `dtype` is the result's, if not x's.

    One program sums all of a row's inputs in order, and the inputs are never rounded to FP8.
    """
    inputs = _Inputs(_in_order(x, weight, None), dtype or x.dtype)
    return _multiply(inputs, weight, bias, None, len(x), max_splits=1)


def multiply_routed(
    x: Tensor,
    stack: Weight,
    bias: Tensor | None,
    pairs: Pairs,
    activation: Activation | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Multiply by each (token, expert) pair's matrix. Return a row for each pair.

    `x` has a row for each token, or for each pair. An `activation` is applied to it first.
    """
    # Experts are not equally popular, so tiles are chosen for one that has twice its share.
    rows_each = min(len(pairs.ids), 2 * pairs.ids.numel() // len(pairs.counts))
    if batch_invariant:
        activated = x if activation is None else activate(x, activation)
        inputs = _Inputs(_in_order(activated, stack, pairs.ids), x.dtype)
        return _multiply(inputs, stack, bias, pairs, rows_each, max_splits=1)
    if activation is None:
        inputs = _prepared(x, stack, pairs.ids, rows_each)
    elif _is_worth_rounding(x, stack, rows_each) and operands_of(stack).group % FLOAT8_GROUP == 0:
        # Gated values have the worst outliers, so each group of them gets a scale of its own.
        values, scales = round_groups_to_float8(x, activation)
        inputs = _Inputs(values[: len(x)], x.dtype, group_scales=scales)
    else:
        inputs = _Inputs(_in_order(activate(x, activation), stack, pairs.ids), x.dtype)
    return _multiply(inputs, stack, bias, pairs, rows_each)


def _is_worth_rounding(x: Tensor, weight: Weight, rows_each: int) -> bool:
    """Whether to quantize the inputs, and multiply in FP8."""
    has_float8 = isinstance(weight, Float8) and gpu_of(x.device).capability >= 89
    return has_float8 and rows_each > _FEW_ROWS and x.dtype != torch.float32


def _prepared(x: Tensor, weight: Weight, ids: Tensor | None, rows_each: int) -> _Inputs:
    x = _in_order(x, weight, ids)
    if not _is_worth_rounding(x, weight, rows_each):
        return _Inputs(x, x.dtype)
    values, scales = round_to_float8(x)
    return _Inputs(values, x.dtype, row_scales=scales)


def _in_order(x: Tensor, weight: Weight, ids: Tensor | None) -> Tensor:
    if isinstance(weight, Int4) and weight.order is not None:
        return reorder(x.contiguous(), weight.order, ids)
    return x.contiguous()


def _tile_for(gpu: Gpu, rows: int, weight: Operands, x: _Inputs, routed: bool) -> Tile:
    if x.values.dtype == torch.float32:  # float32 has no tensor cores, and is short of registers
        return Tile(16 if rows <= 16 else 64, 64, 32, 8, 2)
    if rows <= 16:
        return Tile(16, 64, 256 if weight.kind != "float" and gpu.has_async_mma else 128, 4, 4)
    has_two_sums = (weight.kind == "float" and weight.group > 0) or x.group_scales is not None
    depth = 128 if has_two_sums or x.values.itemsize == 1 else 64
    if rows <= _FEW_ROWS:
        return Tile(64, 64, depth, 4, 4 if gpu.roomy else 3)
    would_spill = depth == 128 and (not gpu.has_async_mma or (has_two_sums and routed))
    return Tile(128, 64 if would_spill else 128, depth, 8, 3)


def _multiply(
    prepared: _Inputs,
    weight: Weight,
    bias: Tensor | None,
    pairs: Pairs | None,
    rows_each: int,
    max_splits: int = _MAX_SPLITS,
) -> Tensor:
    x, dtype, x_row_scales, x_scales = prepared
    gpu = gpu_of(x.device)
    values, scales, zeros, row_scales, group, kind = operands = operands_of(weight)
    if isinstance(weight, Float8) and gpu.capability < 89:
        values = values.view(torch.int8)

    tile = _tile_for(gpu, rows_each, operands, prepared, pairs is not None)
    outputs, inputs = values.shape[-2], x.shape[1]
    rows = pairs.ids.numel() if pairs else len(x)
    jobs = pairs.max_jobs(tile.rows) if pairs else blocks_of(rows, tile.rows)
    tiles = blocks_of(outputs, tile.outputs)
    steps = blocks_of(inputs, tile.depth)
    if group and isinstance(weight, Float8):  # no step crosses into another group
        steps = inputs // group * blocks_of(group, tile.depth)
    resident = gpu.processors * (3 if tile.rows == 16 else 2 if tile.rows == 64 else 1)
    wanted = max(1, min(resident // (jobs * tiles), max_splits, inputs // _MIN_INPUTS))
    splits = blocks_of(steps, blocks_of(steps, wanted))

    y = x.new_empty((rows, outputs), dtype=dtype)
    parts = x.new_empty((splits, rows, outputs) if splits > 1 else 1, dtype=torch.float32)
    launch(
        multiply_tiles, (jobs * tiles, splits),
        x, x_scales, x_row_scales, values, scales, zeros, row_scales, bias, y, parts,
        pairs and pairs.members, pairs and pairs.counts,
        rows, len(pairs.ids) if pairs else 0, rows // len(x), steps, outputs, inputs,
        0 if x_scales is None else x_scales.stride(1),
        EXPERTS=len(pairs.counts) if pairs else 0, KIND=kind, GROUP=group,
        SPAN=gcd(group, tile.depth), ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            _sum_splits, (rows, blocks_of(outputs, _SUM_TILE)), parts, y, splits, outputs,
            MAX_SPLITS=_MAX_SPLITS, TILE=_SUM_TILE,
        )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(parts, y, splits, outputs, MAX_SPLITS: tl.constexpr, TILE: tl.constexpr):
    row, offs = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in tl.static_range(MAX_SPLITS):  # unrolled, so that no load waits for another
        part = parts + (split * tl.num_programs(0) + row) * outputs
        total += tl.load(part + offs, (offs < outputs) & (split < splits), other=0.0)
    tl.store(y + row * outputs + offs, total, offs < outputs)
