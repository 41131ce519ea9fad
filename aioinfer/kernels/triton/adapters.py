"""LoRA in two launches: shrink projects x down to the rank, and expand projects that up into y.

With few tokens, shrink splits the inputs among programs, and expand sums their float32 results in
a fixed order. Both stop at each slot's own rank. Sizes are run-time values, so that a model's
projections share one compiled variant of each.
"""

from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels import Adapt
from aioinfer.kernels.batch import LowRank
from aioinfer.kernels.triton.adapter_jobs import TOKENS, group_tokens, read_job
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.tiling import gpu_of

_MAX_SPLITS = 32  # every program of expand sums all splits
_FIXED_SPLITS = 8  # for batch invariance, whatever the number of tokens
_MIN_STEPS = 2  # the fewest tiles of inputs in a split
# Programs along the rank. They loop over the rest, so a high --max-lora-rank starts few idle ones.
_MAX_RANK_PROGRAMS = 4


def plan_adapters(slots: Tensor, ranks: Tensor, batch_invariant: bool = False) -> Adapt:
    return partial(_adapt, group_tokens(slots, ranks), batch_invariant)


def _adapt(jobs: Tensor, batch_invariant: bool, y: Tensor, x: Tensor, weights: LowRank) -> None:
    down, up = weights.down, weights.up
    tokens = len(x)
    _, max_rank, parts, inputs = down.shape
    rank_tile = 16 if max_rank <= 16 else 32
    rank_tiles = blocks_of(max_rank, rank_tile)
    is_float32 = x.dtype == torch.float32  # float32 has no tensor cores, and is short of registers
    depth, columns, warps = (32, 64, 8) if is_float32 else (128, 128, 4)
    # Strides are passed in units of 16 bytes: Triton itself sees only multiples of 16 values.
    unit = 16 // x.itemsize

    # Enough splits to fill the GPU even if all tokens share one adapter of a low rank.
    wanted = blocks_of(2 * gpu_of(x.device).processors, blocks_of(tokens, TOKENS.value) * parts)
    if batch_invariant:
        wanted = _FIXED_SPLITS
    steps = max(_MIN_STEPS, blocks_of(inputs, depth * min(wanted, _MAX_SPLITS)))
    splits = blocks_of(inputs, depth * steps)
    shrunk = x.new_empty((tokens, parts, splits, rank_tiles * rank_tile), dtype=torch.float32)
    launch(
        _shrink, (len(jobs) * parts, splits, min(rank_tiles, _MAX_RANK_PROGRAMS)),
        jobs, x.contiguous(), down, shrunk, inputs,
        parts, steps, rank_tiles, *(stride // unit for stride in down.stride()[:3]),
        UNIT=unit, RANKS=rank_tile, DEPTH=depth, num_warps=warps, num_stages=3,
    )  # fmt: skip

    ends = tuple(accumulate((*weights.parts, 0, 0)))[:3]
    tiles = sum(blocks_of(size, columns) for size in weights.parts)
    launch(
        _expand, (len(jobs) * tiles,),
        jobs, shrunk, up, y, *ends,
        tiles, parts, splits, rank_tiles, *(stride // unit for stride in up.stride()[:2]),
        UNIT=unit, RANKS=rank_tile, COLUMNS=columns, SPLITS=128 // rank_tile,
        num_warps=warps, num_stages=1,
    )  # fmt: skip


_VARYING = ["parts", "rank_tiles", "slot_stride", "rank_stride"]


@triton.jit(do_not_specialize=[*_VARYING, "steps", "part_stride"])
def _shrink(
    jobs, x, down, shrunk, inputs,
    parts, steps, rank_tiles, slot_stride, rank_stride, part_stride,
    UNIT: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    part, split = tl.program_id(0) % parts, tl.program_id(1)
    slot, rank, token, real = read_job(jobs, tl.program_id(0) // parts)
    start = split * steps * DEPTH
    source = x + token[:, None] * inputs
    down += (slot * slot_stride + part * part_stride) * UNIT
    row = (token * parts + part) * tl.num_programs(1) + split

    for tile in range(tl.program_id(2), tl.cdiv(rank, RANKS), tl.num_programs(2)):
        r = tile * RANKS + tl.arange(0, RANKS)[None, :]
        ptrs = down + r.to(tl.int64) * rank_stride * UNIT
        total = tl.zeros([TOKENS, RANKS], tl.float32)
        for step in range(tl.minimum(steps, tl.cdiv(inputs - start, DEPTH))):
            at = start + step * DEPTH + tl.arange(0, DEPTH)
            values = tl.load(source + at[None, :], real[:, None] & (at < inputs), other=0.0)
            weights = tl.load(ptrs + at[:, None], (r < rank) & (at[:, None] < inputs), other=0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        tl.store(shrunk + row[:, None] * rank_tiles * RANKS + r, total, real[:, None])


@triton.jit(do_not_specialize=[*_VARYING, "tiles", "splits"])
def _expand(
    jobs, shrunk, up, y, first_end, second_end, outputs,
    tiles, parts, splits, rank_tiles, slot_stride, rank_stride,
    UNIT: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    slot, rank, token, real = read_job(jobs, tl.program_id(0) // tiles)
    if rank > 0:
        part, start, end = _locate_tile(
            tl.program_id(0) % tiles, first_end, second_end, outputs, COLUMNS
        )
        column = start + tl.arange(0, COLUMNS)[None, :]
        target, live = y + token[:, None] * outputs + column, real[:, None] & (column < end)
        before = tl.load(target, live, other=0.0)
        first_row = (token * parts + part) * splits

        total = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for tile in range(tl.cdiv(rank, RANKS)):
            r = tile * RANKS + tl.arange(0, RANKS)
            ptrs = up + (slot * slot_stride + r[:, None].to(tl.int64) * rank_stride) * UNIT
            weights = tl.load(ptrs + column, (r[:, None] < rank) & (column < end), other=0.0)
            values = tl.zeros([TOKENS, RANKS], tl.float32)
            for base in range(0, splits, SPLITS):
                split = base + tl.arange(0, SPLITS)[:, None, None]
                at = (first_row[None, :, None] + split) * rank_tiles * RANKS + r[None, None, :]
                values += tl.sum(
                    tl.load(shrunk + at, real[None, :, None] & (split < splits), other=0.0), 0
                )
            total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
        tl.store(target, before.to(tl.float32) + total, live)


@triton.jit
def _locate_tile(tile, first_end, second_end, third_end, COLUMNS: tl.constexpr):
    """Return a tile's part, its first output, and the end of its part. No tile spans two parts."""
    second = tile - tl.cdiv(first_end, COLUMNS)
    third = second - tl.cdiv(second_end - first_end, COLUMNS)
    start = tl.where(second < 0, tile * COLUMNS, first_end + second * COLUMNS)
    start = tl.where(third < 0, start, second_end + third * COLUMNS)
    end = tl.where(second < 0, first_end, tl.where(third < 0, second_end, third_end))
    return (second >= 0).to(tl.int32) + (third >= 0).to(tl.int32), start, end
