"""Latent attention for long prompts, on keys and values that are expanded from the latents first.

At DeepSeek's sizes, an absorbed head spends 1,088 multiply-adds on each pair of query and key, and
an expanded head 320. The expansion pays for itself once a few hundred new tokens share it.

A graph cannot know how long the contexts will be. So the prompts' contexts are laid end to end on
the device, and processed in a fixed number of passes. Each pass expands as many keys as the scratch
holds, and attends to them. A pass with no keys ends at once. A prompt that does not fit in the
passes keeps the absorbed form.

With a sharded cache, only the rank's own keys are expanded, and keys are counted among those.
"""

from dataclasses import replace
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.mla import MAX_EXPANDED_BYTES, HeadSizes
from aioinfer.kernels.triton.attention import (
    LOG2_E,
    LOWEST,
    load_entries,
    load_keys,
    slots_of,
    softmax_step,
)
from aioinfer.kernels.triton.float8 import FIRST_TO_CONVERT, as_stored
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.shards import held_below, last_held
from aioinfer.kernels.triton.tiling import Gpu, Tile, gpu_of, padded

MAX_PASSES = 16  # each pass costs two launches per layer, even when it has no keys
_TILE = tl.constexpr(128)  # the tokens of a job, and the keys that are expanded together
_FIELDS = tl.constexpr(4)
_SHORT_CONTEXT = tl.constexpr(2048)  # the absorbed form would not split a shorter context
_BAND = 16  # heads that go through the jobs together, so that L2 keeps their keys
_WAVES = 8  # the most waves of programs, so that a pass with no keys ends quickly


def prompt_tile(gpu: Gpu, sizes: HeadSizes, dtype: torch.dtype) -> Tile | None:
    """The tile for expanded attention, or None if such heads do not fit the card."""
    if dtype == torch.float32 or sizes.latent % 16 or sizes.rope > 64:
        return None
    rows = _TILE.value
    widest = max(sizes.nope, sizes.value)
    if widest > 128:
        return Tile(rows, 32, 8, 3) if widest <= 256 and gpu.capability == 90 else None
    if gpu.capability == 90:
        return Tile(rows, 128, 8, 2)
    return Tile(rows, 64 if gpu.has_async_mma else 32, 8, 3)


class LongPrompts:
    """One step's long prompts, which are chosen on the device, once for all layers."""

    def __init__(self, batch: Batch, sizes: HeadSizes, tile: Tile, itemsize: int) -> None:
        tokens, sequences = len(batch.tokens), len(batch.rows)
        self._batch = batch
        self._sizes = sizes
        self._tile = tile
        self._gpu = gpu_of(batch.tokens.device)

        longest = max(tokens, batch.block_table.shape[1] * batch.block_size)
        needed = blocks_of(longest, _TILE.value * batch.shard.size)
        room = MAX_EXPANDED_BYTES // (_TILE.value * sizes.expanded * itemsize)
        self._pass_tiles = max(1, min(needed, room))
        self._passes = min(MAX_PASSES, 1 + blocks_of(needed, self._pass_tiles))
        prompts = min(sequences, tokens // sizes.min_expanded_tokens)
        max_jobs = prompts + (tokens - prompts) // _TILE.value

        # The first row of each list holds the list's length.
        self._jobs = batch.rows.new_empty((1 + max_jobs, _FIELDS.value))
        self._key_tiles = batch.rows.new_empty((1 + self._passes * self._pass_tiles, _FIELDS.value))
        self.is_absorbed = torch.zeros_like(batch.tokens)
        """1 for each token that is left to the absorbed form, and 0 for the others and padding."""
        self.others = replace(batch, seq_lens=torch.empty_like(batch.seq_lens))
        """The batch for the absorbed form, in which the long prompts have no keys."""
        # With fewer new tokens than this, half the card would idle while a long context is read.
        busy_tokens = self._gpu.processors * _TILE.value // (2 * sizes.heads)
        launch(
            _choose_prompts, (sequences,),
            batch.rows, batch.query_start_loc, batch.seq_lens,
            self._jobs, self._key_tiles, self.is_absorbed, self.others.seq_lens,
            sequences, sizes.min_expanded_tokens, busy_tokens, self._passes * self._pass_tiles,
            batch.shard.rank, SHARDS=batch.shard.size, BLOCK=512,
        )  # fmt: skip

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        kv_b_proj: Tensor,
        scale: float,
        output: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Write the long prompts' rows of `output`, and of `lse` if it is given."""
        batch, sizes, tile, gpu = self._batch, self._sizes, self._tile, self._gpu
        keys = self._pass_tiles * _TILE.value
        width = sizes.heads * (sizes.nope + sizes.value)
        expanded = queries.new_empty((keys, width))
        rope_keys = queries.new_empty((keys, sizes.rope))
        if lse is None:
            lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        stored, mantissa = as_stored(cache)
        programs = min((len(self._jobs) - 1) * sizes.heads, _WAVES * gpu.processors)
        for pass_index in range(self._passes):
            first_tile = pass_index * self._pass_tiles
            launch(
                _expand_latents, (2 * gpu.processors,),
                self._key_tiles, batch.block_table, stored, kv_b_proj, expanded, rope_keys,
                first_tile, self._pass_tiles,
                batch.block_table.stride(0), batch.held_block_bits,
                LATENT_DIM=sizes.latent, ROPE_DIM=sizes.rope, ROPE_DIMS=padded(sizes.rope),
                WIDTH=width, OUTPUTS=128, DEPTH=gcd(sizes.latent, 64),
                FLOAT8=mantissa, CONVERTS=gpu.capability >= FIRST_TO_CONVERT,
                num_warps=8, num_stages=3,
            )  # fmt: skip
            launch(
                _attend_expanded, (programs,),
                self._jobs, queries, expanded, rope_keys, output, lse,
                first_tile, self._pass_tiles, scale, batch.shard.rank, SHARDS=batch.shard.size,
                HEADS=sizes.heads, BAND=gcd(sizes.heads, _BAND),
                NOPE_DIM=sizes.nope, NOPE_DIMS=padded(sizes.nope),
                ROPE_DIM=sizes.rope, ROPE_DIMS=padded(sizes.rope),
                VALUE_DIM=sizes.value, VALUE_DIMS=padded(sizes.value),
                ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip


@triton.jit
def _tiles_if_long(
    starts, lengths, index, live, min_tokens, busy_tokens, shard, SHARDS: tl.constexpr
):
    """Return each sequence's tiles of new tokens and of keys. Only a long prompt has any."""
    count = tl.load(starts + index + 1, live, other=0) - tl.load(starts + index, live, other=0)
    length = held_below(tl.load(lengths + index, live, other=0), shard, SHARDS)
    is_long = (count >= min_tokens) & ((count >= busy_tokens) | (length <= _SHORT_CONTEXT))
    return tl.where(is_long, tl.cdiv(count, _TILE), 0), tl.where(is_long, tl.cdiv(length, _TILE), 0)


@triton.jit(do_not_specialize=["sequences", "min_tokens", "busy_tokens", "room", "shard"])
def _choose_prompts(
    rows, starts, lengths, jobs, key_tiles, is_absorbed, absorbed_lengths,
    sequences, min_tokens, busy_tokens, room, shard, SHARDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program lists one sequence's jobs and key tiles, after the earlier sequences'."""
    seq, lane = tl.program_id(0), tl.arange(0, BLOCK)
    wanted, first_job, first_tile = 0, 0, 0
    for base in range(0, seq, BLOCK):
        earlier = base + lane
        jobs_each, tiles_each = _tiles_if_long(
            starts, lengths, earlier, earlier < seq, min_tokens, busy_tokens, shard, SHARDS
        )
        fits = wanted + tl.cumsum(tiles_each, 0) <= room
        wanted += tl.sum(tiles_each, 0)
        first_job += tl.sum(tl.where(fits, jobs_each, 0), 0)
        first_tile += tl.sum(tl.where(fits, tiles_each, 0), 0)
    seq_jobs, seq_tiles = _tiles_if_long(
        starts, lengths, seq, seq < sequences, min_tokens, busy_tokens, shard, SHARDS
    )
    seq_jobs = tl.where(wanted + seq_tiles <= room, seq_jobs, 0)
    seq_tiles = tl.where(seq_jobs > 0, seq_tiles, 0)
    if seq == sequences - 1:
        tl.store(jobs, first_job + seq_jobs)
        tl.store(key_tiles, first_tile + seq_tiles)

    row, start, length = tl.load(rows + seq), tl.load(starts + seq), tl.load(lengths + seq)
    count = tl.load(starts + seq + 1) - start
    tl.store(absorbed_lengths + seq, tl.where(seq_jobs > 0, 0, length))
    for base in range(0, tl.where(seq_jobs > 0, 0, count), BLOCK):
        tl.store(is_absorbed + start + base + lane, 1, base + lane < count)
    for base in range(0, seq_jobs, BLOCK):
        job, live = jobs + (1 + first_job + base + lane) * _FIELDS, base + lane < seq_jobs
        # The last tokens see the most keys, so go first.
        done = (seq_jobs - 1 - base - lane) * _TILE
        tl.store(job, start + done, live)
        tl.store(job + 1, tl.minimum(count - done, _TILE), live)
        tl.store(job + 2, length - count + done, live)
        tl.store(job + 3, first_tile, live)
    for base in range(0, seq_tiles, BLOCK):
        tile, live = key_tiles + (1 + first_tile + base + lane) * _FIELDS, base + lane < seq_tiles
        tl.store(tile, row, live)
        tl.store(tile + 1, (base + lane) * _TILE, live)
        tl.store(tile + 2, held_below(length, shard, SHARDS), live)


@triton.jit(do_not_specialize=["first_tile", "pass_tiles", "table_stride", "block_bits"])
def _expand_latents(
    key_tiles, table, cache, weight, expanded, rope_keys,
    first_tile, pass_tiles, table_stride, block_bits,
    LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, ROPE_DIMS: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    FLOAT8: tl.constexpr, CONVERTS: tl.constexpr,
):  # fmt: skip
    """Multiply this pass's latents by `kv_b_proj`, and copy their rotary keys out of the pages."""
    TYPE: tl.constexpr = expanded.dtype.element_ty
    PARTS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    tiles = tl.minimum(tl.load(key_tiles) - first_tile, pass_tiles)
    for work in tl.range(tl.program_id(0), tiles * PARTS, tl.num_programs(0), num_stages=1):
        tile = key_tiles + (1 + first_tile + work // PARTS) * _FIELDS
        blocks = table + tl.load(tile).to(tl.int64) * table_stride
        # Positions past the end repeat the last key, so that attention's loads need no mask.
        key = tl.minimum(tl.load(tile + 1) + tl.arange(0, _TILE), tl.load(tile + 2) - 1)
        entry = cache + slots_of(blocks, key, block_bits) * (LATENT_DIM + ROPE_DIM)
        index = work // PARTS * _TILE + tl.arange(0, _TILE)[:, None]
        if work % PARTS == 0:
            dim = tl.arange(0, ROPE_DIMS)[None, :]
            rope = load_keys(entry + LATENT_DIM, TYPE, ROPE_DIM, ROPE_DIMS, FLOAT8, CONVERTS)
            tl.store(rope_keys + index * ROPE_DIM + dim, rope, dim < ROPE_DIM)

        output = work % PARTS * OUTPUTS + tl.arange(0, OUTPUTS)
        weights = weight + tl.minimum(output, WIDTH - 1) * LATENT_DIM
        total = tl.zeros([_TILE, OUTPUTS], tl.float32)
        for at in range(0, LATENT_DIM, DEPTH):
            latents = load_entries(entry + at, TYPE, DEPTH, DEPTH, FLOAT8, CONVERTS)
            columns = load_entries(weights + at, TYPE, DEPTH, DEPTH, None, False)
            total = tl.dot(latents, tl.trans(columns), total)
        tl.store(expanded + index * WIDTH + output[None, :], total, output[None, :] < WIDTH)


@triton.jit(do_not_specialize=["first_tile", "pass_tiles", "shard"])
def _attend_expanded(
    jobs, queries, expanded, rope_keys, output, lse, first_tile, pass_tiles, scale, shard,
    SHARDS: tl.constexpr, HEADS: tl.constexpr, BAND: tl.constexpr,
    NOPE_DIM: tl.constexpr, NOPE_DIMS: tl.constexpr,
    ROPE_DIM: tl.constexpr, ROPE_DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_DIMS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of a job's tokens, against this pass's part of their keys.

    Earlier passes left their result in `output`, and its base-2 log-sum-exp in `lse`.
    """
    TYPE: tl.constexpr = queries.dtype.element_ty
    listed, programs = tl.load(jobs), tl.num_programs(0)
    for work in tl.range(
        tl.program_id(0), listed * HEADS, programs, num_stages=1, disable_licm=True
    ):
        job = jobs + (1 + work // BAND % listed) * _FIELDS
        head = work // (BAND * listed) * BAND + work % BAND
        token, count, position = tl.load(job), tl.load(job + 1), tl.load(job + 2)
        origin = (first_tile - tl.load(job + 3)) * _TILE  # the position of the scratch's first key
        first_key = tl.maximum(origin, 0)
        end_key = tl.minimum(
            held_below(position + count, shard, SHARDS), origin + pass_tiles * _TILE
        )
        if first_key < end_key:
            offset = tl.arange(0, ROWS)
            index = (tl.minimum(token + offset, token + count - 1) * HEADS + head).to(tl.int64)
            query = queries + index * (NOPE_DIM + ROPE_DIM)
            q = load_entries(query, TYPE, NOPE_DIM, NOPE_DIMS, None, False)
            q_rope = load_entries(query + NOPE_DIM, TYPE, ROPE_DIM, ROPE_DIMS, None, False)
            row_max = tl.full([ROWS], LOWEST, tl.float32)
            row_sum = tl.zeros([ROWS], tl.float32)
            acc = tl.zeros([ROWS, VALUE_DIMS], tl.float32)

            for start in range(first_key, end_key, KEYS):
                key = start + tl.arange(0, KEYS)
                entry = expanded + ((key - origin) * HEADS + head) * (NOPE_DIM + VALUE_DIM)
                rope_key = rope_keys + (key - origin) * ROPE_DIM
                k = load_entries(entry, TYPE, NOPE_DIM, NOPE_DIMS, None, False)
                k_rope = load_entries(rope_key, TYPE, ROPE_DIM, ROPE_DIMS, None, False)
                v = load_entries(entry + NOPE_DIM, TYPE, VALUE_DIM, VALUE_DIMS, None, False)
                scores = tl.dot(q, tl.trans(k), tl.dot(q_rope, tl.trans(k_rope)))
                if start + KEYS - 1 > last_held(position, shard, SHARDS):
                    seen = key[None, :] <= last_held(position + offset[:, None], shard, SHARDS)
                    scores = tl.where(seen, scores, -float("inf"))
                row_max, row_sum, acc = softmax_step(
                    scores, v, row_max, row_sum, acc, LOG2_E * scale
                )

            index = ((token + offset) * HEADS + head).to(tl.int64)
            dim, live = tl.arange(0, VALUE_DIMS)[None, :], offset < count
            to, exists = (
                output + index[:, None] * VALUE_DIM + dim,
                live[:, None] & (dim < VALUE_DIM),
            )
            if first_key > 0:
                earlier_lse = tl.load(lse + index, live, other=0.0)
                new_max = tl.maximum(row_max, earlier_lse)
                alpha, share = tl.exp2(row_max - new_max), tl.exp2(earlier_lse - new_max)
                acc = acc * alpha[:, None] + tl.load(to, exists, other=0.0) * share[:, None]
                row_sum = row_sum * alpha + share
                row_max = new_max
                tl.debug_barrier()  # another warp may write what this one has read
            tl.store(to, acc * (1.0 / row_sum)[:, None], exists)
            tl.store(lse + index, row_max + tl.log2(row_sum), live)
