"""What a product's inputs may need first: rounding to 8 bits, or the order of a 4-bit weight."""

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
    """Return the values, and a float32 scale for each token."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), dtype=torch.float32)
    launch(_round_to_float8, (len(x),), x, values, scales, x.shape[1], TILE=_TILE)
    return values, scales


def round_groups_to_float8(
    x: Tensor, activation: Activation | None = None
) -> tuple[Tensor, Tensor]:
    """Round x, or what `activation` makes of it, with a scale for each `FLOAT8_GROUP` of a token.

    Scales are [tokens, groups] as cuBLAS wants them: by columns, each a multiple of 16 bytes. So
    both results have up to three more rows than x, which hold anything.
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
    """With `experts`, each has its own order, and the result has a row for each pair."""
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
        at = base + tl.arange(0, TILE)
        some = tl.load(x + token * inputs + at, at < inputs, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(some))
    scale = tl.max(largest, 0) / _LARGEST
    tl.store(scales + token, scale)
    for base in range(0, inputs, TILE):
        at = base + tl.arange(0, TILE)
        some = tl.load(x + token * inputs + at, at < inputs, other=0.0).to(tl.float32)
        tl.store(values + token * inputs + at, (some / scale).to(tl.float8e4nv), at < inputs)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _round_groups_to_float8(
    x, values, scales, tokens, rows, inputs, alpha, limit,
    KIND: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    token, group = (index // tl.cdiv(inputs, GROUP)).to(tl.int64), index % tl.cdiv(inputs, GROUP)
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    at, live = token * inputs + column, (token < tokens) & (column < inputs)
    if KIND is None:
        some = tl.load(x + at, live, other=0.0).to(tl.float32)
    else:
        some = load_activated(x, token, at, live, alpha, limit, KIND, inputs)
    scale = tl.maximum(tl.max(tl.abs(some), 1, keep_dims=True), 1e-20) / _LARGEST
    tl.store(scales + group * rows + token, scale, token < tokens)
    tl.store(values + at, (some / scale).to(tl.float8e4nv), live)


@triton.jit(do_not_specialize=["repeats"])
def _reorder(x, order, experts, ordered, inputs, columns, repeats, TILE: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if experts is not None:
        order += tl.load(experts + row) * columns
    source = x + row // repeats * inputs + tl.load(order + at, at < columns, other=0)
    tl.store(ordered + row * columns + at, tl.load(source), at < columns)
