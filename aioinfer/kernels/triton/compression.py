"""Pools tokens into the entries of a compressed cache, in two launches.

The first writes all of the step's inputs to the tail. The second has a program for each token,
which returns at once unless its token completes an entry. The launches cannot be one, since a
prompt may share blocks that another prompt computes in the same step.
"""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.triton.attention import LOWEST, slots_of
from aioinfer.kernels.triton.entries import row_of
from aioinfer.kernels.triton.float8 import as_stored, store_entry
from aioinfer.kernels.triton.launch import launch, power_of_two

_TILE = 4096  # the values that a program pools at a time


def compress_and_cache(
    x: Tensor,
    pooling: Pooling,
    weights: CompressorWeights,
    tail_batch: Batch,
    tail: Tensor,
    batch: Batch,
    cache: Tensor,
) -> None:
    tokens = len(x)
    launch(
        _write_tail, (tokens,), x, tail_batch.slot_mapping, tail, x.stride(0),
        WIDTH=pooling.width, COLUMNS=power_of_two(pooling.width),
    )  # fmt: skip
    stored, mantissa = as_stored(cache)
    dims = power_of_two(pooling.size)
    launch(
        _compress, (tokens,),
        tail, *weights, stored, batch.positions, batch.slot_mapping,
        batch.rows, batch.query_start_loc, tail_batch.block_table,
        len(batch.rows), tail_batch.block_table.stride(0), batch.block_size.bit_length() - 1,
        pooling.norm_eps,
        SIZE=pooling.size, DIMS=dims, CHANNELS=pooling.channels, WIDTH=pooling.width,
        RATIO=pooling.tokens_per_entry, SPAN=pooling.span,
        ROWS=min(pooling.span, max(1, _TILE // dims)),
        PAIRS=pooling.rope_dim // 2, TRAILING=pooling.rope_trailing, FLOAT8=mantissa, num_warps=8,
    )  # fmt: skip


@triton.jit
def _write_tail(x, slots, tail, x_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    live = (column < WIDTH) & (slot >= 0)
    tl.store(tail + slot * WIDTH + column, tl.load(x + token * x_stride + column, live), live)


@triton.jit(do_not_specialize=["sequences", "table_stride", "block_bits"])
def _compress(
    tail, position_bias, norm, cos_sin_cache, cache, positions, slots, rows, starts, tail_table,
    sequences, table_stride, block_bits, eps,
    SIZE: tl.constexpr, DIMS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    RATIO: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
    PAIRS: tl.constexpr, TRAILING: tl.constexpr, FLOAT8: tl.constexpr,
):  # fmt: skip
    """An online softmax for each channel, over the entry's tokens, `ROWS` at a time."""
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    first = tl.load(positions + token) + 1 - RATIO
    if (slot >= 0) & ((first + RATIO) % RATIO == 0):
        blocks = tail_table + row_of(token, rows, starts, sequences) * table_stride
        dim = tl.arange(0, DIMS)
        highest = tl.full([DIMS], LOWEST, tl.float32)
        total = tl.zeros([DIMS], tl.float32)
        entry = tl.zeros([DIMS], tl.float32)
        for base in range(0, SPAN, ROWS):
            offset = base + tl.arange(0, ROWS)[:, None]
            position = first + RATIO - SPAN + offset
            channel = offset // RATIO * SIZE + dim[None, :]
            source = tail + slots_of(blocks, tl.maximum(position, 0), block_bits) * WIDTH + channel
            exists = (position >= 0) & (dim[None, :] < SIZE)
            values = tl.load(source, exists, other=0.0).to(tl.float32)
            gates = tl.zeros_like(values)
            if position_bias is not None:
                gates = tl.load(source + CHANNELS, exists, other=0.0).to(tl.float32)
                gates += tl.load(position_bias + offset % RATIO * CHANNELS + channel, exists, 0.0)
            gates = tl.where(position >= 0, gates, -float("inf"))
            new_highest = tl.maximum(highest, tl.max(gates, 0))
            decay = tl.exp(highest - new_highest)
            shares = tl.exp(gates - new_highest[None, :])
            total = total * decay + tl.sum(shares, 0)
            entry = entry * decay + tl.sum(shares * values, 0)
            highest = new_highest
        entry /= total

        if norm is not None:
            entry *= tl.rsqrt(tl.sum(entry * entry, 0) / SIZE + eps)
            entry *= tl.load(norm + dim, dim < SIZE, other=0.0)
        if cos_sin_cache is not None:
            rotation = cos_sin_cache + first.to(tl.int64) * (2 * PAIRS)
            entry = rotate(entry, rotation, 1.0, SIZE, PAIRS, TRAILING)
        elif PAIRS > 0:
            rotation = tail + (slots_of(blocks, first, block_bits) + 1) * WIDTH - 2 * PAIRS
            entry = rotate(entry, rotation, 1.0, SIZE, PAIRS, TRAILING)
        store_entry(cache + slot * SIZE + dim, entry, dim < SIZE, FLOAT8)


@triton.jit
def rotate(x, rotation, direction, SIZE: tl.constexpr, PAIRS: tl.constexpr, TRAILING: tl.constexpr):
    """Apply RoPE to a float32 vector, given the address of its cosines and sines."""
    DIMS: tl.constexpr = x.shape[0]
    if TRAILING:
        one, other = tl.split(tl.reshape(x, [DIMS // 2, 2]))
        pair = tl.arange(0, DIMS // 2) - (SIZE // 2 - PAIRS)
        cos, sin = _cos_sin(rotation, pair, (pair >= 0) & (pair < PAIRS), direction, PAIRS)
        turned = tl.reshape(tl.join(one * cos - other * sin, other * cos + one * sin), [DIMS])
    else:
        dim = tl.arange(0, DIMS)
        cos, sin = _cos_sin(rotation, dim % PAIRS, dim < 2 * PAIRS, direction, PAIRS)
        partner = tl.gather(x, (dim + PAIRS) % (2 * PAIRS), 0)
        turned = x * cos + partner * tl.where(dim < PAIRS, -sin, sin)
    return turned


@triton.jit
def _cos_sin(rotation, pair, turns, direction, PAIRS: tl.constexpr):
    cos = tl.load(rotation + pair, turns, other=1.0).to(tl.float32)
    sin = tl.load(rotation + PAIRS + pair, turns, other=0.0).to(tl.float32)
    return cos, sin * direction
