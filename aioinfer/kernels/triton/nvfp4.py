"""The operands of Blackwell's 4-bit product, as cuBLAS takes them.

A row's e2m1 codes lie in order, two to a byte with the first in the low bits. Each group of 16
codes has an e4m3 scale. Scales lie in tiles of 128 rows by 4 groups: four bytes for each of rows 0,
32, 64 and 96, then for rows 1, 33, 65 and 97, and so on. Tiles are ordered by group first, and then
by row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.quantized import Float4
from aioinfer.kernels.triton.finite import nan_unless_finite
from aioinfer.kernels.triton.float8 import nearest_code
from aioinfer.kernels.triton.launch import blocks_of, launch

GROUP = 16
TILE_INPUTS = 4 * GROUP
"""Sizes must be multiples of this, so that no tile of scales is cut short."""

_TILE_ROWS = 128
_ROWS, _COLUMNS = 16, 512  # the tile of one program


class Operand(NamedTuple):
    codes: Tensor  # float4_e2m1fn_x2 [rows, inputs / 2]
    scales: list[Tensor]
    """The groups' scales, in tiles, and a float32 [1] that multiplies them all."""


def round_to_nvfp4(x: Tensor, input_scale: Tensor) -> Operand:
    """Quantize activations to NVFP4. Values above the calibrated maximum saturate."""
    codes, scales, grid = _allocate(x, *x.shape)
    launch(
        _round_to_nvfp4, grid, x, codes, scales, input_scale, *x.shape,
        ROWS=_ROWS, COLUMNS=_COLUMNS, num_warps=8,
    )  # fmt: skip
    return Operand(codes.view(torch.float4_e2m1fn_x2), [scales, input_scale])


def repack(weight: Float4) -> Operand:
    """Copy a weight into cuBLAS's layout for one product. Small steps need the stored layout."""
    assert weight.row_scales is not None
    codes, scales, grid = _allocate(weight.words, len(weight), weight.columns)
    launch(
        _repack, grid, weight.words, weight.scales, codes.view(torch.int32),
        scales.view(torch.int32), len(weight), weight.columns, ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return Operand(codes.view(torch.float4_e2m1fn_x2), [scales, weight.row_scales[:1]])


def _allocate(like: Tensor, rows: int, inputs: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Return the codes, the scales, and a grid that covers the scales' padding too."""
    padded = blocks_of(rows, _TILE_ROWS) * _TILE_ROWS
    codes = like.new_empty((rows, inputs // 2), dtype=torch.uint8)
    scales = like.new_empty(padded * inputs // GROUP, dtype=torch.float8_e4m3fn)
    return codes, scales, (padded // _ROWS, blocks_of(inputs, _COLUMNS))


@triton.jit
def _scale_word(row, tile, inputs):
    """Where the four scales of a row's `tile` of 64 inputs lie, counted in words."""
    return (row // 128 * (inputs // 64) + tile) * 128 + row % 32 * 4 + row % 128 // 32


@triton.jit(do_not_specialize=["tokens"])
def _round_to_nvfp4(
    x, codes, scales, global_scale, tokens, inputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    input_scale = tl.load(global_scale)
    token, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    row_start, column = token.to(tl.int64) * inputs, first + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + row_start + column, (token < tokens) & (column < inputs), other=0.0)
    values = tl.reshape(values.to(tl.float32), [ROWS, COLUMNS // 16, 16])

    # e2m1 has no NaN, so a group that is not finite gets a scale of NaN.
    largest = tl.max(tl.abs(values), 2) + tl.sum(nan_unless_finite(values), 2)
    scale = (largest / (6.0 * input_scale)).to(tl.float8e4nv)
    group = first // 16 + tl.arange(0, COLUMNS // 16)[None, :]
    at = 4 * _scale_word(token, group // 4, inputs) + group % 4
    tl.store(scales + at, scale, group * 16 < inputs)

    step = scale.to(tl.float32) * input_scale
    values *= tl.where(step > 0, 1.0 / step, 0.0)[:, :, None]
    nibbles = nearest_code(values, 1, 0, 6.0) | tl.where(values < 0, 8, 0)
    low, high = tl.split(tl.reshape(nibbles, [ROWS, COLUMNS // 2, 2]))
    pair = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
    at = token.to(tl.int64) * (inputs // 32 * 16) + pair
    tl.store(codes + at, low | high << 4, (token < tokens) & (pair < inputs // 32 * 16))


@triton.jit
def _repack(
    words, scales, codes, tiled_scales, outputs, inputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """In each run of four words, byte t of new word i is nibbles i and 4 + i of old word t."""
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    word, width = first // 8 + tl.arange(0, COLUMNS // 8)[None, :], inputs // 32 * 4
    at, live = row * width + word, (row < outputs) & (word < width)
    runs = tl.reshape(tl.load(words + at, live), [ROWS, COLUMNS // 32, 4, 1])
    t, i = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    pairs = (runs >> 4 * i & 0x0F) | (runs >> 12 + 4 * i & 0xF0)
    tl.store(codes + at, tl.reshape(tl.sum(pairs << 8 * t, 2), [ROWS, COLUMNS // 8]), live)

    tile = first // 64 + tl.arange(0, COLUMNS // 64)[None, :]
    exists = tile * 64 < inputs
    four = tl.load(scales + tile * outputs + row, exists & (row < outputs), other=0)
    tl.store(tiled_scales + _scale_word(row, tile, inputs), four, exists)
