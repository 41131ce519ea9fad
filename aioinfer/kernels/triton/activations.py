"""What a product's inputs may need first: rounding to 8 bits, or the order of a 4-bit weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import blocks_of, launch

_TILE = 2048
_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


def round_to_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values, and a float32 scale for each token."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), dtype=torch.float32)
    launch(_round_to_float8, (len(x),), x, values, scales, x.shape[1], TILE=_TILE)
    return values, scales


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


@triton.jit(do_not_specialize=["repeats"])
def _reorder(x, order, experts, ordered, inputs, columns, repeats, TILE: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if experts is not None:
        order += tl.maximum(tl.load(experts + row), 0) * columns
    source = x + row // repeats * inputs + tl.load(order + at, at < columns, other=0)
    tl.store(ordered + row * columns + at, tl.load(source), at < columns)
