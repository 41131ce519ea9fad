"""The indexer of DeepSeek's sparse attention: one launch scores a token's keys, and one picks.

A graph cannot know how long the contexts will be, so each token's scores have room for the longest.
A step with more tokens than that leaves memory for takes several turns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.kernels.mla import Select
from aioinfer.kernels.triton.attention import load_entries, slots_of
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.mla import row_of
from aioinfer.kernels.triton.tiling import gpu_of, padded

_MOST_SCORES = 1 << 27  # 512 MiB
_PROGRAMS = 4  # for each processor, among which the keys of a small step's tokens are dealt


def plan_indexer(batch: Batch) -> Select:
    table, tokens = batch.block_table, len(batch.tokens)
    room = blocks_of(table.shape[1] * batch.block_size, 16) * 16
    turn = min(tokens, max(1, _MOST_SCORES // room))

    def select(queries: Tensor, weights: Tensor, cache: Tensor, top_k: int) -> Tensor:
        queries, weights = queries.contiguous(), weights.contiguous()
        _, heads, head_dim = queries.shape
        scores, selected = table.new_empty((turn, room)), table.new_empty((tokens, top_k))
        for first in range(0, tokens, turn):
            count = min(turn, tokens - first)
            launch(
                _score_keys, (count, blocks_of(_PROGRAMS * gpu_of(table.device).processors, count)),
                queries, weights, cache, scores, batch.positions, batch.slot_mapping,
                batch.rows, batch.query_start_loc, table,
                first, room, len(batch.rows), table.stride(0), batch.block_size.bit_length() - 1,
                TOP_K=top_k, HEADS=heads, COLUMNS=padded(heads),
                HEAD_DIM=head_dim, DIMS=padded(head_dim),
                KEYS=32 if queries.dtype == torch.float32 else 64, num_warps=4, num_stages=5,
            )  # fmt: skip
            launch(
                _pick_top_keys, (count,), scores, selected, batch.positions, batch.slot_mapping,
                first, room, TOP_K=top_k, BLOCK=4096, num_warps=16,
            )  # fmt: skip
        return selected

    return select


@triton.jit(do_not_specialize=["first", "sequences", "table_stride", "block_bits"])
def _score_keys(
    queries, weights, cache, scores, positions, slots, rows, starts, table,
    first, room, sequences, table_stride, block_bits,
    TOP_K: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Scores are stored as integers in the floats' order."""
    token = first + tl.program_id(0)
    length = tl.load(positions + token) + 1
    if (length > TOP_K) & (tl.load(slots + token) >= 0):
        blocks = table + row_of(token, rows, starts, sequences) * table_stride
        head, dim = tl.arange(0, COLUMNS)[None, :], tl.arange(0, DIMS)[:, None]
        line = token.to(tl.int64) * HEADS + head
        q = tl.load(queries + line * HEAD_DIM + dim, (head < HEADS) & (dim < HEAD_DIM), other=0.0)
        weight = tl.load(weights + line, head < HEADS, other=0.0)
        scores += tl.program_id(0).to(tl.int64) * room
        for start in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
            key = start + tl.arange(0, KEYS)
            entry = cache + slots_of(blocks, tl.minimum(key, length - 1), block_bits) * HEAD_DIM
            k = load_entries(entry, q.dtype, HEAD_DIM, DIMS, None, False)
            score = tl.sum(tl.maximum(tl.dot(k, q, input_precision="ieee"), 0.0) * weight, 1)
            bits = score.to(tl.int32, bitcast=True)
            tl.store(scores + key, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), key < length)


@triton.jit(do_not_specialize=["first"])
def _pick_top_keys(
    scores, selected, positions, slots, first, room, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token = first + tl.program_id(0)
    length, lane = tl.load(positions + token) + 1, tl.arange(0, BLOCK)
    scores += tl.program_id(0).to(tl.int64) * room
    selected += token.to(tl.int64) * TOP_K
    if (length > TOP_K) & (tl.load(slots + token) >= 0):
        cutoff, reaching = _cutoff(scores, length, TOP_K, BLOCK)
        taken, tied = 0, 0
        for base in range(0, length, BLOCK):
            score = _read_scores(scores, base + lane, length)
            ties = (score == cutoff).to(tl.int32)
            late_enough = tied + tl.cumsum(ties, 0) > reaching - TOP_K
            chosen = ((score > cutoff) | ((score == cutoff) & late_enough)).to(tl.int32)
            tl.store(selected + taken + tl.cumsum(chosen, 0) - 1, base + lane, chosen == 1)
            taken, tied = taken + tl.sum(chosen, 0), tied + tl.sum(ties, 0)
    else:
        for base in range(0, TOP_K, BLOCK):
            tl.store(selected + base + lane, base + lane, base + lane < TOP_K)


@triton.jit
def _read_scores(scores, key, length):
    """Past the end, they are lower than any float's."""
    # A row is whole runs of 16, and a mask that keeps to those lets the loads be wide.
    score = tl.load(scores + key, key < tl.cdiv(length, 16) * 16)
    return tl.where(key < length, score, -(2**31))


@triton.jit
def _cutoff(scores, length, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """A score, and how many reach it: `TOP_K`, but for ties. Each pass settles two of its bits."""
    cutoff, step, reaching = tl.full([], -(2**31), tl.int32), tl.full([], 2**30, tl.int32), length
    while (step > 0) & (reaching > TOP_K):
        low = cutoff + step
        middle = low + step
        high = middle + step
        at_low, at_middle, at_high = (tl.zeros([BLOCK], tl.int32),) * 3
        for base in tl.range(0, length, BLOCK, num_stages=3):
            score = _read_scores(scores, base + tl.arange(0, BLOCK), length)
            at_low += (score >= low).to(tl.int32)
            at_middle += (score >= middle).to(tl.int32)
            at_high += (score >= high).to(tl.int32)
        cutoff, reaching = _raised(cutoff, reaching, low, tl.sum(at_low, 0), TOP_K)
        cutoff, reaching = _raised(cutoff, reaching, middle, tl.sum(at_middle, 0), TOP_K)
        cutoff, reaching = _raised(cutoff, reaching, high, tl.sum(at_high, 0), TOP_K)
        step >>= 2
    return cutoff, reaching


@triton.jit
def _raised(cutoff, reaching, candidate, count, TOP_K: tl.constexpr):
    return tl.where(count >= TOP_K, candidate, cutoff), tl.where(count >= TOP_K, count, reaching)
