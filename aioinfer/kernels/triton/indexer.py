"""The indexer of sparse attention: one launch scores keys, and one picks the top k.

Scoring is cut into jobs as attention is, so that a tile of keys is read once for several tokens.

A graph cannot know how long the contexts will be, so each token's scores have room for the longest.
If that leaves too little memory for all of a step's tokens, the step takes several passes.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.mla import Select, selection_size
from aioinfer.kernels.triton.attention import load_entries
from aioinfer.kernels.triton.entries import entry_slots_of
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.shards import held_below
from aioinfer.kernels.triton.tile_map import Cut, TileMap, map_tiles, read_job
from aioinfer.kernels.triton.tiling import Gpu, gpu_of, padded

MAX_SCORES = 1 << 27  # 512 MiB
_SHARES = 8  # shares for each SM, which holds about two programs at a time


def long_job_tokens(gpu: Gpu, heads: int, dtype: torch.dtype) -> int:
    """The tokens of a long job: as many as fit the registers, with a column for each head."""
    if dtype == torch.float32:  # float32 has no tensor cores
        return 1
    return max(1, (256 if gpu.capability == 90 else 128) // padded(heads))


def plan_indexer(batch: Batch) -> Select:
    table = batch.block_table
    tokens = len(batch.tokens)
    gpu = gpu_of(batch.tokens.device)
    tokens_per_entry = batch.tokens_per_entry
    shard = batch.shard
    room = blocks_of(table.shape[1] * batch.block_size, 16 * tokens_per_entry * shard.size) * 16
    pass_tokens = min(tokens, max(1, MAX_SCORES // room))
    maps: dict[tuple[int, Cut], TileMap] = {}

    def select(
        queries: Tensor, weights: Tensor, cache: Tensor, top_k: int, *, expand: bool = False
    ) -> Tensor:
        spread = tokens_per_entry if expand else 1
        queries, weights = queries.contiguous(), weights.contiguous()
        _, heads, head_dim = queries.shape
        shares = _SHARES * gpu.processors
        cut = Cut(
            behind=2**30,
            ahead=0,
            short_tokens=1,
            long_tokens=long_job_tokens(gpu, heads, queries.dtype),
            short_shares=shares,
            long_shares=shares,
        )
        scores = table.new_empty((pass_tokens, room))
        dtype = torch.int64 if shard.size > 1 else torch.int32
        selected = table.new_empty((tokens, selection_size(top_k, spread)), dtype=dtype)
        for first in range(0, tokens, pass_tokens):
            count = min(pass_tokens, tokens - first)
            if (first, cut) not in maps:
                maps[first, cut] = map_tiles(_token_range(batch, first, count), cut)
            plan = maps[first, cut]
            # With 3 stages, two long jobs fit an SM, and each multiplies while the other sums.
            for jobs, job_tokens, stages in (plan.short, 1, 5), (plan.long, cut.long_tokens, 3):
                if len(jobs) == 1:
                    continue
                launch(
                    _score_keys, (min(len(jobs) - 1, shares),),
                    jobs, queries, weights, cache, scores, table,
                    first, room, table.stride(0), batch.block_size.bit_length() - 1, shard.rank,
                    SHARDS=shard.size, TOP_K=top_k, POOL=tokens_per_entry, HEADS=heads,
                    COLUMNS=padded(heads), HEAD_DIM=head_dim, DIMS=padded(head_dim),
                    TOKENS=job_tokens, KEYS=32 if queries.dtype == torch.float32 else 64,
                    num_warps=4, num_stages=stages,
                )  # fmt: skip
            launch(
                _pick_top_keys, (count,), scores, selected, batch.positions, batch.query_start_loc,
                len(batch.rows), first, room, shard.rank, SHARDS=shard.size,
                TOP_K=top_k, POOL=tokens_per_entry, SPREAD=spread, BLOCK=4096, num_warps=16,
            )  # fmt: skip
        return selected

    return select


def _token_range(batch: Batch, first: int, count: int) -> Batch:
    """The batch for `map_tiles`, as it would be if the step had only these tokens."""
    if count == len(batch.tokens):
        return batch
    starts = batch.query_start_loc - first
    kept = starts.clamp(0, count)
    return replace(
        batch,
        tokens=batch.tokens[first : first + count],
        query_start_loc=kept,
        seq_lens=batch.seq_lens - (starts - kept)[1:],
    )


@triton.jit(do_not_specialize=["first", "table_stride", "block_bits", "shard"])
def _score_keys(
    jobs, queries, weights, cache, scores, table, first, room, table_stride, block_bits, shard,
    SHARDS: tl.constexpr, TOP_K: tl.constexpr, POOL: tl.constexpr, HEADS: tl.constexpr,
    COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """Store scores as integers that sort like the floats. A job's tokens count from `first`."""
    TYPE: tl.constexpr = queries.dtype.element_ty
    first_job, programs = tl.program_id(0), tl.num_programs(0)
    for job in tl.range(first_job, tl.load(jobs), programs, num_stages=1, disable_licm=True):
        row, token, count, position, first_key, end_key, _ = read_job(jobs, job)
        if (position + count) // POOL > TOP_K:  # otherwise every key is selected anyway
            first_key = held_below(first_key // POOL, shard, SHARDS)
            end_key = held_below(end_key // POOL, shard, SHARDS)
            blocks = table + row.to(tl.int64) * table_stride
            column = tl.arange(0, TOKENS * COLUMNS)
            # Columns past the last token or head load the last one again.
            index = (first + token + tl.minimum(column // COLUMNS, count - 1)).to(tl.int64) * HEADS
            index += tl.minimum(column % COLUMNS, HEADS - 1)
            q = load_entries(queries + index * HEAD_DIM, TYPE, HEAD_DIM, DIMS, None, False)
            weight = tl.load(weights + index, column % COLUMNS < HEADS, other=0.0)
            offset = tl.arange(0, TOKENS)[None, :]
            job_scores = scores + (token + offset).to(tl.int64) * room
            for start in range(first_key, end_key, KEYS):
                key = start + tl.arange(0, KEYS)
                slots = entry_slots_of(
                    blocks, tl.minimum(key, end_key - 1), block_bits, POOL, shard, SHARDS
                )
                k = load_entries(cache + slots * HEAD_DIM, TYPE, HEAD_DIM, DIMS, None, False)
                products = tl.dot(k, tl.trans(q), input_precision="ieee")
                weighted = tl.maximum(products, 0.0) * weight[None, :]
                score = tl.sum(tl.reshape(weighted, [KEYS, TOKENS, COLUMNS]), 2)
                bits = score.to(tl.int32, bitcast=True)
                ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
                live = (key[:, None] < end_key) & (offset < count)
                tl.store(job_scores + key[:, None], ordered, live)


@triton.jit(do_not_specialize=["sequences", "first", "shard"])
def _pick_top_keys(
    scores, selected, positions, starts, sequences, first, room, shard, SHARDS: tl.constexpr,
    TOP_K: tl.constexpr, POOL: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A key stands for `POOL` tokens, and takes `SPREAD` places in the result."""
    WIDTH: tl.constexpr = (TOP_K + 1) * SPREAD - 1
    token = first + tl.program_id(0)
    seen = (tl.load(positions + token) + 1) // POOL
    is_scored = (seen > TOP_K) & (token < tl.load(starts + sequences))
    length = tl.where(is_scored, held_below(seen, shard, SHARDS), 0)
    lane = tl.arange(0, BLOCK)
    scores += tl.program_id(0).to(tl.int64) * room
    selected += token.to(tl.int64) * WIDTH
    if length > TOP_K:
        cutoff, reaching = find_cutoff(scores, length, TOP_K, BLOCK)
        taken, tied = 0, 0
        for base in range(0, length, BLOCK):
            score = read_scores(scores, base + lane, length)
            ties = (score == cutoff).to(tl.int32)
            late_enough = tied + tl.cumsum(ties, 0) > reaching - TOP_K
            chosen = ((score > cutoff) | ((score == cutoff) & late_enough)).to(tl.int32)
            places = selected + (taken + tl.cumsum(chosen, 0) - 1) * SPREAD
            if SHARDS > 1:
                tl.store(places, _candidate(score, (base + lane) * SHARDS + shard), chosen == 1)
            else:
                for offset in range(SPREAD):
                    tl.store(places + offset, (base + lane) * SPREAD + offset, chosen == 1)
            taken, tied = taken + tl.sum(chosen, 0), tied + tl.sum(ties, 0)
        if SPREAD > 1:
            tail = tl.arange(0, SPREAD)
            tl.store(selected + TOP_K * SPREAD + tail, length * SPREAD + tail, tail < SPREAD - 1)
    else:
        for base in range(0, WIDTH, BLOCK):
            if SHARDS > 1:  # without scores, the merge must prefer the earliest entries
                entry = (base + lane) * SHARDS + shard
                score = tl.where(is_scored, read_scores(scores, base + lane, length), -entry)
                tl.store(selected + base + lane, _candidate(score, entry), base + lane < WIDTH)
            else:
                tl.store(selected + base + lane, base + lane, base + lane < WIDTH)


@triton.jit
def _candidate(score, entry):
    return (score.to(tl.int64) << 32) + entry


@triton.jit
def read_scores(scores, key, length):
    """Load scores of 32 or 64 bits. The scores past the end read as the lowest integer."""
    BITS: tl.constexpr = scores.dtype.element_ty.primitive_bitwidth
    # Rows are padded to multiples of 16, and a mask at that granularity allows vector loads.
    score = tl.load(scores + key, key < tl.cdiv(length, 16) * 16)
    return tl.where(key < length, score, -(2 ** (BITS - 1)))


@triton.jit
def find_cutoff(scores, length, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Return the top-k threshold, and how many scores reach it: `TOP_K`, unless there are ties.

    Each pass over the scores settles two bits of the threshold.
    """
    TYPE: tl.constexpr = scores.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    cutoff = tl.full([], -(2 ** (BITS - 1)), TYPE)
    step = tl.full([], 2 ** (BITS - 2), TYPE)
    reaching = length
    while (step > 0) & (reaching > TOP_K):
        low = cutoff + step
        middle = low + step
        high = middle + step
        at_low, at_middle, at_high = (tl.zeros([BLOCK], tl.int32),) * 3
        for base in tl.range(0, length, BLOCK, num_stages=3):
            score = read_scores(scores, base + tl.arange(0, BLOCK), length)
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
