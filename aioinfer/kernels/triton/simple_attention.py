"""Paged attention in one plain kernel, for a shape at which the tiled kernel fails on some card.

Each program takes one head of one token. The kernel needs no plan, no tensor cores and no
pipelining, so it shares no likely fault with the tiled kernel. It is slow on long prompts, but a
graph can hold it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.float8 import FIRST_TO_CONVERT, as_stored, widen
from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.kernels.triton.shards import held_below
from aioinfer.kernels.triton.tiling import gpu_of

_TILE_VALUES = 4096  # keys in a tile, times their size
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


def plan_attention(batch: Batch) -> Attend:
    def attend(
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, head_dim = queries.shape
        output = queries.new_empty(queries.shape)
        stored, mantissa = as_stored(cache)
        dims = power_of_two(head_dim)
        launch(
            _simple_attention, (tokens * heads,),
            queries.contiguous(), stored, sinks, output, lse,
            batch.rows, batch.query_start_loc, batch.seq_lens, batch.block_table,
            len(batch.rows), batch.block_table.stride(0), batch.held_block_bits,
            batch.shard.rank, spec.behind, spec.ahead, spec.scale, spec.soft_cap,
            SHARDS=batch.shard.size,
            HEADS=heads, KV_HEADS=cache.shape[2], SLOT=cache.stride(0), HEAD_DIM=head_dim,
            DIMS=dims, KEYS=min(64, _TILE_VALUES // dims), FLOAT8=mantissa,
            CONVERTS=gpu_of(queries.device).capability >= FIRST_TO_CONVERT, num_stages=1,
        )  # fmt: skip
        return output

    return attend


@triton.jit(
    do_not_specialize=["sequences", "table_stride", "block_bits", "shard", "behind", "ahead"]
)
def _simple_attention(
    queries, cache, sinks, output, lse, rows, starts, lengths, table,
    sequences, table_stride, block_bits, shard, behind, ahead, scale, soft_cap,
    SHARDS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SLOT: tl.constexpr, HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr, KEYS: tl.constexpr, FLOAT8: tl.constexpr, CONVERTS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if token >= tl.load(starts + sequences):  # padding
        return
    sequence = _sequence_of(token, starts, sequences)
    length = tl.load(lengths + sequence)
    position = length - tl.load(starts + sequence + 1) + token
    first_key = held_below(tl.maximum(position - behind, 0), shard, SHARDS)
    end_key = held_below(tl.minimum(position + ahead + 1, length), shard, SHARDS)
    blocks = table + tl.load(rows + sequence).to(tl.int64) * table_stride
    cache += head // (HEADS // KV_HEADS) * HEAD_DIM

    dim = tl.arange(0, DIMS)
    offs = tl.program_id(0).to(tl.int64) * HEAD_DIM + dim
    query = tl.load(queries + offs, dim < HEAD_DIM, other=0.0).to(tl.float32) * scale
    row_max = tl.full([], _LOWEST, tl.float32)
    row_sum = tl.zeros([], tl.float32)
    acc = tl.zeros([DIMS], tl.float32)
    for start in range(first_key, end_key, KEYS):
        key = start + tl.arange(0, KEYS)
        seen = key < end_key
        block = tl.load(blocks + (key >> block_bits), seen, other=0).to(tl.int64)
        slot = (block << block_bits) + (key & ((1 << block_bits) - 1))
        entry = cache + slot[:, None] * SLOT + dim[None, :]
        exists = seen[:, None] & (dim[None, :] < HEAD_DIM)
        scores = tl.sum(_load(entry, exists, FLOAT8, CONVERTS) * query[None, :], 1)
        if soft_cap is not None:
            scores = soft_cap * (1.0 - 2.0 / (tl.exp(2.0 * scores / soft_cap) + 1.0))  # tanh
        scores = tl.where(seen, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 0))
        alpha = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max)
        values = _load(entry + KV_HEADS * HEAD_DIM, exists, FLOAT8, CONVERTS)
        row_sum = row_sum * alpha + tl.sum(weights, 0)
        acc = acc * alpha + tl.sum(values * weights[:, None], 0)
        row_max = new_max

    if sinks is not None:
        row_sum += tl.exp(tl.load(sinks + head) - row_max)
    tl.store(output + offs, acc / row_sum, dim < HEAD_DIM)
    if lse is not None:
        tl.store(lse + tl.program_id(0), row_max * _LOG2_E + tl.log2(row_sum))


@triton.jit
def _sequence_of(token, starts, sequences):
    """Count the sequences that end before the token."""
    ended = 0
    for base in range(0, sequences, 128):
        index = base + tl.arange(0, 128)
        ends = tl.load(starts + 1 + index, index < sequences, other=token + 1)
        ended += tl.sum((ends <= token).to(tl.int32), 0)
    return ended


@triton.jit
def _load(entries, exists, FLOAT8: tl.constexpr, CONVERTS: tl.constexpr):
    values = tl.load(entries, exists, other=0.0)
    if FLOAT8 is not None:
        values = widen(values, FLOAT8, CONVERTS)
    return values.to(tl.float32)
