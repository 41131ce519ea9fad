"""Paged attention whose result for a token is the same, bit for bit, in any step.

The order of every sum depends only on the keys' positions. A sequence's keys are cut into stripes,
which are dealt in turn to a fixed number of lanes. Each lane has a softmax of its own over whole
tiles, and the lanes are then folded in order. A key that a token does not see changes no bit.

A small step gives each lane a program, and folds them in a second launch. A large step fills the
GPU anyway, so one program runs the lanes and folds them. Prefills and decodes use the same tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.attention import (
    LOG2_E,
    LOWEST,
    load_entries,
    load_keys,
    load_queries,
    rows_from,
    slots_of,
    softmax_step,
)
from aioinfer.kernels.triton.float8 import FIRST_TO_CONVERT, as_stored
from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.kernels.triton.tile_map import Cut, TileMap, map_tiles, read_job
from aioinfer.kernels.triton.tiling import Gpu, Tile, gpu_of, group_size, padded

_LANES = tl.constexpr(16)
_STRIPE = tl.constexpr(512)  # keys
_MAX_SPLIT_TOKENS = 64  # a larger step runs a job's lanes in one program


def plan_attention(batch: Batch) -> Attend:
    maps: dict[Cut, TileMap] = {}

    def attend(
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        assert lse is None, "-dcp is refused in this mode"
        queries = queries.contiguous()
        tokens, heads, head_dim = queries.shape
        kv_heads = cache.shape[2]
        group = group_size(heads // kv_heads, head_dim)
        gpu = gpu_of(queries.device)
        tile = _tile_for(gpu, head_dim)
        # With one share for each kind of job, the tile map splits no sequence's keys.
        cut = Cut(spec.behind, spec.ahead, tile.rows // group, tile.rows // group, 1, 1)
        if cut not in maps:
            maps[cut] = map_tiles(batch, cut)

        splits = tokens <= _MAX_SPLIT_TOKENS
        held = (_LANES.value, tokens * heads) if splits else (1, 1)
        lane_values = queries.new_empty((*held, head_dim), dtype=torch.float32)
        lane_stats = lane_values.new_empty((*held, 2))
        output = torch.empty_like(queries)
        stored, mantissa = as_stored(cache)
        for jobs in maps[cut].short, maps[cut].long:
            if len(jobs) > 1:
                launch(
                    _attend_lanes, ((len(jobs) - 1) * (heads // group), held[0]),
                    jobs, queries, stored, sinks, batch.block_table, output, lane_values,
                    lane_stats, held[1], batch.block_table.stride(0),
                    batch.block_size.bit_length() - 1, cut.behind, cut.ahead, spec.scale,
                    spec.soft_cap,
                    HEADS=heads, KV_HEADS=kv_heads, GROUP=group, SLOT=cache.stride(0),
                    HEAD_DIM=head_dim, DIMS=padded(head_dim), FLOAT8=mantissa,
                    CONVERTS=gpu.capability >= FIRST_TO_CONVERT,
                    ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
                    maxnreg=255,
                )  # fmt: skip
        if splits:
            launch(
                _fold_lanes, (tokens * heads,), lane_values, lane_stats, sinks, output,
                HEADS=heads, HEAD_DIM=head_dim, DIMS=power_of_two(head_dim), num_warps=1,
            )  # fmt: skip
        return output

    return attend


def _tile_for(gpu: Gpu, head_dim: int) -> Tile:
    """A program holds two sums for each result, so these tiles are lower than the usual ones."""
    if head_dim <= 64:
        return Tile(64, 64, 4, 5)
    if head_dim <= 128:
        return Tile(64, 32, 4 if gpu.has_async_mma else 8, 5)
    return Tile(32, 32, 8, 3) if head_dim <= 256 else Tile(16, 16, 8, 3)


@triton.jit(do_not_specialize=["lane_stride", "table_stride", "block_bits", "behind", "ahead"])
def _attend_lanes(
    jobs, queries, cache, sinks, table, output, lane_values, lane_stats,
    lane_stride, table_stride, block_bits, behind, ahead, scale, soft_cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SLOT: tl.constexpr,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, FLOAT8: tl.constexpr, CONVERTS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The grid's second axis has one program, or one a lane."""
    groups: tl.constexpr = HEADS // GROUP
    job = tl.program_id(0) // groups
    if job >= tl.load(jobs):
        return
    first_head = tl.program_id(0) % groups * GROUP
    cache += first_head // (HEADS // KV_HEADS) * HEAD_DIM
    qk_scale = LOG2_E * (scale if soft_cap is None else soft_cap)
    row, token, count, position, first_key, end_key, _ = read_job(jobs, job)
    blocks = table + row.to(tl.int64) * table_stride
    offset, head, index = rows_from(token, first_head, HEADS, GROUP, ROWS)
    live = offset < count
    q = load_queries(queries + index.to(tl.int64) * HEAD_DIM, live, HEAD_DIM, DIMS, FLOAT8)
    first_seen = position + offset - behind
    last_seen = tl.minimum(position + offset + ahead, end_key - 1)

    total_max = tl.full([ROWS], LOWEST, tl.float32)
    total_sum = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, DIMS], tl.float32)
    STRIPE_TILES: tl.constexpr = _STRIPE // KEYS
    lanes = tl.minimum(tl.cdiv(end_key, _STRIPE), _LANES)
    for lane in tl.range(tl.program_id(1), lanes, tl.num_programs(1), num_stages=1):
        row_max = tl.full([ROWS], LOWEST, tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, DIMS], tl.float32)
        first_tile = _lane_tiles_before(first_key // KEYS, lane, STRIPE_TILES)
        end_tile = _lane_tiles_before(tl.cdiv(end_key, KEYS), lane, STRIPE_TILES)
        for tile in range(first_tile, end_tile):
            start = (tile // STRIPE_TILES * _LANES + lane) * _STRIPE + tile % STRIPE_TILES * KEYS
            key = start + tl.arange(0, KEYS)
            # The slots of keys outside the job's range may hold anything, so they are not read.
            read = tl.minimum(tl.maximum(key, first_key), end_key - 1)
            entry = cache + slots_of(blocks, read, block_bits) * SLOT
            k = load_keys(entry, q.dtype, HEAD_DIM, DIMS, FLOAT8, CONVERTS)
            scores = tl.dot(q, tl.trans(k))
            v = load_entries(entry + KV_HEADS * HEAD_DIM, q.dtype, HEAD_DIM, DIMS, FLOAT8, CONVERTS)
            if soft_cap is not None:
                scores = 1.0 - 2.0 / (tl.exp(scores * (2.0 * scale / soft_cap)) + 1.0)  # tanh
            seen = (key[None, :] >= first_seen[:, None]) & (key[None, :] <= last_seen[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            row_max, row_sum, acc = softmax_step(scores, v, row_max, row_sum, acc, qk_scale)
        total_max, total_sum, total = _fold(total_max, total_sum, total, row_max, row_sum, acc)

    dim = tl.arange(0, DIMS)[None, :]
    exists = live[:, None] & (dim < HEAD_DIM)
    if tl.num_programs(1) == 1:
        result = _normalize(total_max, total_sum, total, sinks, head)
        tl.store(output + index[:, None].to(tl.int64) * HEAD_DIM + dim, result, exists)
    else:  # one lane was folded into nothing, which changed no bit
        held = tl.program_id(1) * lane_stride + index
        saw_keys = (total_sum != 0)[:, None]
        tl.store(lane_values + held[:, None] * HEAD_DIM + dim, total, exists & saw_keys)
        tl.store(lane_stats + 2 * held, total_max, live)
        tl.store(lane_stats + 2 * held + 1, total_sum, live)


@triton.jit
def _lane_tiles_before(tile, lane, STRIPE_TILES: tl.constexpr):
    """How many of a sequence's tiles before this one belong to the lane."""
    in_last_round = tile % (_LANES * STRIPE_TILES) - lane * STRIPE_TILES
    whole_rounds = tile // (_LANES * STRIPE_TILES)
    return whole_rounds * STRIPE_TILES + tl.minimum(tl.maximum(in_last_round, 0), STRIPE_TILES)


# Two kernels must round alike in these functions, so each product and sum is an explicit `fma`.


@triton.jit
def _fold(total_max, total_sum, total, lane_max, lane_sum, lane):
    new_max = tl.maximum(total_max, lane_max)
    kept = tl.exp2(total_max - new_max)
    added = tl.exp2(lane_max - new_max)
    total_sum = tl.fma(lane_sum, added, total_sum * kept)
    total = tl.fma(lane, tl.broadcast_to(added[:, None], lane.shape), total * kept[:, None])
    return new_max, total_sum, total


@triton.jit
def _normalize(total_max, total_sum, total, sinks, head):
    if sinks is not None:
        total_sum += tl.exp2(tl.fma(tl.load(sinks + head), LOG2_E, -total_max))
    return total * (1.0 / total_sum)[:, None]


@triton.jit
def _fold_lanes(
    lane_values, lane_stats, sinks, output,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of one token."""
    index = tl.program_id(0) + tl.arange(0, 1)
    dim = tl.arange(0, DIMS)[None, :]
    total_max = tl.full([1], LOWEST, tl.float32)
    total_sum = tl.zeros([1], tl.float32)
    total = tl.zeros([1, DIMS], tl.float32)
    for lane in tl.static_range(_LANES):  # unrolled, so that no lane's loads wait for another's
        held = lane * tl.num_programs(0) + index
        lane_max = tl.load(lane_stats + 2 * held)
        lane_sum = tl.load(lane_stats + 2 * held + 1)
        was_written = (lane_sum != 0)[:, None] & (dim < HEAD_DIM)
        values = tl.load(lane_values + held[:, None] * HEAD_DIM + dim, was_written, other=0.0)
        total_max, total_sum, total = _fold(total_max, total_sum, total, lane_max, lane_sum, values)
    result = _normalize(total_max, total_sum, total, sinks, index % HEADS)
    tl.store(output + index[:, None] * HEAD_DIM + dim, result, dim < HEAD_DIM)
