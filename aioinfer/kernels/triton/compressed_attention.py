"""DeepSeek V4's attention, in three launches.

The first normalises and rotates the queries and the KV, and caches the KV. In the second, a program
takes some heads of one token, since each token has keys of its own, and reads each key once as both
key and value. With few tokens, several programs share a token's keys (flash decoding). The third
merges those pieces, adds the sinks, and turns the result back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.triton.attention import LOG2_E, LOWEST, load_keys, softmax_step
from aioinfer.kernels.triton.compression import rotate
from aioinfer.kernels.triton.entries import entry_slots_of, row_of
from aioinfer.kernels.triton.float8 import FIRST_TO_CONVERT, as_stored, store_entry
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.tiling import gpu_of, padded

_HEADS = 16  # the heads that a program takes: one tile of the tensor cores
_MAX_PIECES = 32


def rope_heads(x: Tensor, positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
    tokens, heads, head_dim = x.shape
    rotated = x.new_empty(x.shape)
    launch(
        _rope_heads, (tokens, heads), x.contiguous(), rotated, positions, cos_sin_cache,
        None, None, None, None, None, None, HEADS=heads, SIZE=head_dim,
        DIMS=power_of_two(head_dim), PAIRS=cos_sin_cache.shape[2], FLOAT8=None, num_warps=1,
    )  # fmt: skip
    return rotated


def compressed_attention(
    queries: Tensor, kv: Tensor, weights: SharedKVWeights, window: Window, entries: Entries | None
) -> Tensor:
    batch = window.batch
    tokens, heads, head_dim = queries.shape
    sizes = {"HEADS": heads, "SIZE": head_dim, "DIMS": padded(head_dim)}
    pairs = weights.cos_sin_cache.shape[2]
    recent, mantissa = as_stored(window.cache)
    rotated = queries.new_empty(queries.shape)
    launch(
        _rope_heads, (tokens, heads + 1),
        queries.contiguous(), rotated, batch.positions, weights.cos_sin_cache, weights.norm_eps,
        kv, kv.stride(0), weights.kv_norm, batch.slot_mapping, recent,
        **sizes, PAIRS=pairs, FLOAT8=mantissa, num_warps=1,
    )  # fmt: skip

    gpu = gpu_of(queries.device)
    is_float32 = queries.dtype == torch.float32  # which has no tensor cores, and fewer registers
    keys = 16 if is_float32 else 32
    groups = blocks_of(heads, _HEADS)
    pieces = min(_MAX_PIECES, blocks_of(_most_keys(window, entries), keys))
    pieces = max(1, min(pieces, gpu.processors // (tokens * groups)))
    output = queries.new_empty(queries.shape)
    parts = output if pieces == 1 else queries.new_empty((tokens, heads, pieces, head_dim))
    part_lse = queries.new_empty((tokens, heads, pieces), dtype=torch.float32)
    selected = entries and entries.selected
    launch(
        _attend, (tokens * groups, pieces),
        rotated, parts, part_lse, batch.positions, batch.slot_mapping, batch.rows,
        batch.query_start_loc, recent, batch.block_table,
        entries and as_stored(entries.cache)[0], entries and entries.batch.block_table, selected,
        len(batch.rows), batch.block_table.stride(0),
        entries.batch.block_table.stride(0) if entries else 0,
        batch.block_size.bit_length() - 1, window.size, head_dim**-0.5,
        **sizes, RATIO=entries.batch.tokens_per_entry if entries else 1,
        TOP_K=0 if selected is None else selected.shape[1], ROWS=_HEADS, KEYS=keys,
        FLOAT8=mantissa, CONVERTS=gpu.capability >= FIRST_TO_CONVERT,
        num_warps=8, num_stages=2 if is_float32 else 5,
        maxnreg=255,  # left to itself, ptxas spills a few registers to fit more programs
    )  # fmt: skip
    launch(
        _finish, (tokens, heads), parts, part_lse, weights.sinks, batch.positions,
        batch.slot_mapping, weights.cos_sin_cache, output, pieces, **sizes, PAIRS=pairs,
        PIECES=1 if pieces == 1 else _MAX_PIECES, num_warps=1 if pieces == 1 else 8,
    )  # fmt: skip
    return output


def _most_keys(window: Window, entries: Entries | None) -> int:
    if entries is None:
        return window.size
    if entries.selected is not None:
        return window.size + entries.selected.shape[1]
    batch = entries.batch
    return window.size + batch.block_table.shape[1] * batch.block_size // batch.tokens_per_entry


@triton.jit
def _rope_heads(
    queries, rotated, positions, cos_sin_cache, eps, kv, kv_stride, kv_norm, slots, cache,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr,
    FLOAT8: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token. The one after the last head takes the token's KV."""
    token = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, DIMS)
    rotation = cos_sin_cache + tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    if tl.program_id(1) < HEADS:
        at = (token * HEADS + tl.program_id(1)) * SIZE + dim
        query = tl.load(queries + at, dim < SIZE, other=0.0).to(tl.float32)
        if eps is not None:
            query *= tl.rsqrt(tl.sum(query * query, 0) / SIZE + eps)
        tl.store(rotated + at, rotate(query, rotation, 1.0, SIZE, PAIRS, True), dim < SIZE)
    elif kv is not None:
        slot = tl.load(slots + token).to(tl.int64)
        key = tl.load(kv + token * kv_stride + dim, dim < SIZE, other=0.0).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key, 0) / SIZE + eps)
        key *= tl.load(kv_norm + dim, dim < SIZE, other=0.0)
        key = rotate(key, rotation, 1.0, SIZE, PAIRS, True)
        store_entry(cache + slot * SIZE + dim, key, (dim < SIZE) & (slot >= 0), FLOAT8)


@triton.jit(
    do_not_specialize=["sequences", "recent_stride", "entry_stride", "block_bits", "window"]
)
def _attend(
    queries, parts, part_lse, positions, slots, rows, starts, recent, recent_table,
    entries, entry_table, selected, sequences, recent_stride, entry_stride, block_bits, window,
    scale, HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    FLOAT8: tl.constexpr, CONVERTS: tl.constexpr,
):  # fmt: skip
    """A token's tiles of keys are its window's and then its entries'. Pieces share them evenly."""
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token = tl.program_id(0) // GROUPS
    if tl.load(slots + token) < 0:
        return
    row = row_of(token, rows, starts, sequences)
    length = tl.load(positions + token) + 1
    oldest = tl.maximum(length - window, 0)
    num_entries = 0
    if entries is not None:
        num_entries = length // RATIO
    if selected is not None:
        num_entries = tl.minimum(num_entries, TOP_K)
        selected += token.to(tl.int64) * TOP_K
    window_keys = tl.cdiv(length - oldest, KEYS) * KEYS
    share = tl.cdiv(tl.cdiv(window_keys + num_entries, KEYS), tl.num_programs(1)) * KEYS
    first = tl.program_id(1) * share

    head = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS)
    index = token.to(tl.int64) * HEADS + head
    dim = tl.arange(0, DIMS)[None, :]
    exists = (head[:, None] < HEADS) & (dim < SIZE)
    q = tl.load(queries + index[:, None] * SIZE + dim, exists, other=0.0)
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DIMS], tl.float32)
    row_max, row_sum, acc = _add_keys(
        q, row_max, row_sum, acc, recent, recent_table + row * recent_stride, None,
        oldest + first, tl.minimum(oldest + first + share, length), block_bits, scale,
        SIZE, 1, KEYS, FLOAT8, CONVERTS,
    )  # fmt: skip
    if entries is not None:
        first -= window_keys
        row_max, row_sum, acc = _add_keys(
            q, row_max, row_sum, acc, entries, entry_table + row * entry_stride, selected,
            tl.maximum(first, 0), tl.minimum(first + share, num_entries), block_bits, scale,
            SIZE, RATIO, KEYS, FLOAT8, CONVERTS,
        )  # fmt: skip

    part = index * tl.num_programs(1) + tl.program_id(1)
    inverse = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
    tl.store(parts + part[:, None] * SIZE + dim, acc * inverse[:, None], exists)
    tl.store(part_lse + part, row_max + tl.log2(row_sum), head < HEADS)


@triton.jit
def _add_keys(
    q, row_max, row_sum, acc, cache, blocks, selected, first, end, block_bits, scale,
    SIZE: tl.constexpr, RATIO: tl.constexpr, KEYS: tl.constexpr,
    FLOAT8: tl.constexpr, CONVERTS: tl.constexpr,
):  # fmt: skip
    """Add a cache's entries from `first` to `end`, or that range of those `selected`."""
    for start in range(first, end, KEYS):
        key = start + tl.arange(0, KEYS)
        entry = tl.minimum(key, end - 1)  # the slots past the end may hold anything
        if selected is not None:
            entry = tl.load(selected + entry)
        stored = cache + entry_slots_of(blocks, entry, block_bits, RATIO) * SIZE
        kv = load_keys(stored, q.dtype, SIZE, q.shape[1], FLOAT8, CONVERTS)
        scores = tl.dot(q, tl.trans(kv), input_precision="ieee")
        scores = tl.where(key[None, :] < end, scores, -float("inf"))
        row_max, row_sum, acc = softmax_step(scores, kv, row_max, row_sum, acc, scale * LOG2_E)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["pieces"])
def _finish(
    parts, part_lse, sinks, positions, slots, cos_sin_cache, output, pieces,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr,
    PIECES: tl.constexpr,
):  # fmt: skip
    """Average a head's pieces, weighted by their denominators, which are kept as base-2 logs."""
    if tl.load(slots + tl.program_id(0)) < 0:
        return
    index = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    piece = tl.arange(0, PIECES)
    dim = tl.arange(0, DIMS)
    lse = tl.load(part_lse + index * pieces + piece, piece < pieces, other=-float("inf"))
    sink = tl.load(sinks + tl.program_id(1)) * LOG2_E
    highest = tl.maximum(tl.max(lse, 0), sink)
    weight = tl.exp2(lse - highest)
    weight /= tl.sum(weight, 0) + tl.exp2(sink - highest)
    exists = (piece[:, None] < pieces) & (dim[None, :] < SIZE)
    part = tl.load(parts + (index * pieces + piece[:, None]) * SIZE + dim[None, :], exists, 0.0)
    result = tl.sum(part.to(tl.float32) * weight[:, None], 0)
    rotation = cos_sin_cache + tl.load(positions + tl.program_id(0)).to(tl.int64) * (2 * PAIRS)
    result = rotate(result, rotation, -1.0, SIZE, PAIRS, True)
    tl.store(output + index * SIZE + dim, result, dim < SIZE)
