"""Prepares a matmul's inputs: quantizes them to FP8, or permutes them for act-order weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.pointwise import load_activated
from aioinfer.specs.mlp import Activation

FLOAT8_GROUP = 128
_TILE = 2048
_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


def round_to_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize x to FP8. Return the values, and a float32 scale for each token."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), dtype=torch.float32)
    launch(_round_to_float8, (len(x),), x, values, scales, x.shape[1], TILE=_TILE)
    return values, scales


def round_groups_to_float8(
    x: Tensor, activation: Activation | None = None
) -> tuple[Tensor, Tensor]:
    """Quantize x, or `activation` of x, to FP8 with a scale for each `FLOAT8_GROUP` values.

    Scales are [tokens, groups] in cuBLAS's layout: column-major, with each column a multiple of 16
    bytes. So both results have up to three more rows than x, whose values are undefined.
    """
    inputs = x.shape[1] // (2 if activation and activation.gated else 1)
    rows, groups = 4 * blocks_of(len(x), 4), blocks_of(inputs, FLOAT8_GROUP)
    values = x.new_empty((rows, inputs), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((groups, rows), dtype=torch.float32)
    launch(
        _round_groups_to_float8, (blocks_of(len(x) * groups * FLOAT8_GROUP, _TILE),),
        x, values, scales, len(x), rows, inputs,
        activation and float(activation.alpha), activation and float(activation.limit),
        KIND=activation and activation.kind, GROUP=FLOAT8_GROUP, GROUPS=_TILE // FLOAT8_GROUP,
    )  # fmt: skip
    return values, scales.T


def reorder(x: Tensor, order: Tensor, experts: Tensor | None) -> Tensor:
    """Permute the columns of x by `order`.

    With `experts`, each expert has its own order, and the result has a row for each (token, expert)
    pair.
    """
    rows, columns = len(x) if experts is None else experts.numel(), order.shape[-1]
    ordered = x.new_empty((rows, columns))
    launch(
        _reorder, (rows, blocks_of(columns, _TILE)), x, order, experts, ordered,
        x.shape[1], columns, rows // len(x), TILE=_TILE,
    )  # fmt: skip
    return ordered


@triton.jit
def _round_to_float8(x, values, scales, inputs, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    largest = tl.full([TILE], 1e-20, tl.float32)  # so that a row of zeros has a scale
    for base in range(0, inputs, TILE):
        offs = base + tl.arange(0, TILE)
        block = tl.load(x + token * inputs + offs, offs < inputs, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(block))
    scale = tl.max(largest, 0) / _LARGEST
    tl.store(scales + token, scale)
    for base in range(0, inputs, TILE):
        offs = base + tl.arange(0, TILE)
        block = tl.load(x + token * inputs + offs, offs < inputs, other=0.0).to(tl.float32)
        tl.store(values + token * inputs + offs, (block / scale).to(tl.float8e4nv), offs < inputs)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _round_groups_to_float8(
    x, values, scales, tokens, rows, inputs, alpha, limit,
    KIND: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    token, group = (index // tl.cdiv(inputs, GROUP)).to(tl.int64), index % tl.cdiv(inputs, GROUP)
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    offs, live = token * inputs + column, (token < tokens) & (column < inputs)
    if KIND is None:
        block = tl.load(x + offs, live, other=0.0).to(tl.float32)
    else:
        block = load_activated(x, token, offs, live, alpha, limit, KIND, inputs)
    scale = tl.maximum(tl.max(tl.abs(block), 1, keep_dims=True), 1e-20) / _LARGEST
    tl.store(scales + group * rows + token, scale, token < tokens)
    tl.store(values + offs, (block / scale).to(tl.float8e4nv), live)


@triton.jit(do_not_specialize=["repeats"])
def _reorder(x, order, experts, ordered, inputs, columns, repeats, TILE: tl.constexpr):
    row, offs = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if experts is not None:
        order += tl.load(experts + row) * columns
    source = x + row // repeats * inputs + tl.load(order + offs, offs < columns, other=0)
    tl.store(ordered + row * columns + offs, tl.load(source), offs < columns)
