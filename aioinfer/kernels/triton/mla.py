"""Latent attention: the kernel that fills its cache, and its plan for the paged attention kernel.

The paged attention kernel computes the absorbed form. Long prompts go to `mla_prompts.py`.

Sparse attention runs the paged kernel too. Each token is treated as a sequence of its own, in
blocks of one token, whose row of the block table lists the slots that the indexer chose for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.mla import AttendLatent, HeadSizes, Parts
from aioinfer.kernels.triton.attention import PagedAttention, slots_of
from aioinfer.kernels.triton.entries import row_of
from aioinfer.kernels.triton.finite import nan_unless_finite, zero_unless_finite
from aioinfer.kernels.triton.float8 import as_stored, store_entry
from aioinfer.kernels.triton.heads import multiply_heads
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.mla_prompts import LongPrompts, prompt_tile
from aioinfer.kernels.triton.tiling import Tiling, gpu_of

_HEADS = 8  # the heads that one program rotates


def rope_and_cache_latent(
    queries: Parts,
    keys: Parts,
    batch: Batch,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    norm: Tensor | None,
    eps: float,
    interleaved: bool,
) -> Tensor:
    tokens, heads, nope_dim = queries.nope.shape
    latent_dim = keys.nope.shape[1]
    stored, mantissa = as_stored(cache)
    if cos_sin_cache is None:
        launch(
            _cache_latent, (tokens,),
            keys.nope, batch.slot_mapping, norm, stored, keys.nope.stride(0), eps,
            LATENT_DIM=latent_dim, LATENT_DIMS=power_of_two(latent_dim), FLOAT8=mantissa,
        )  # fmt: skip
        return queries.nope
    pairs = cos_sin_cache.shape[2]
    joined = queries.nope.new_empty((tokens, heads, nope_dim + 2 * pairs))
    launch(
        _rope_and_cache_latent, (tokens, blocks_of(heads, _HEADS)),
        *queries, *keys, batch.positions, batch.slot_mapping, cos_sin_cache, norm, joined, stored,
        *queries.nope.stride()[:2], *queries.rope.stride()[:2],
        keys.nope.stride(0), keys.rope.stride(0), eps,
        HEADS=heads, ROWS=_HEADS, NOPE_DIM=nope_dim, NOPE_DIMS=power_of_two(nope_dim),
        LATENT_DIM=latent_dim, LATENT_DIMS=power_of_two(latent_dim),
        PAIRS=pairs, COLUMNS=power_of_two(pairs), INTERLEAVED=interleaved, FLOAT8=mantissa,
    )  # fmt: skip
    return joined


@triton.jit
def _rope_and_cache_latent(
    q_nope, q_rope, k_nope, k_rope, positions, slots, cos_sin_cache, norm, joined, cache,
    nope_token_stride, nope_head_stride, rope_token_stride, rope_head_stride,
    k_nope_stride, k_rope_stride, eps,
    HEADS: tl.constexpr, ROWS: tl.constexpr, NOPE_DIM: tl.constexpr, NOPE_DIMS: tl.constexpr,
    LATENT_DIM: tl.constexpr, LATENT_DIMS: tl.constexpr,
    PAIRS: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr, FLOAT8: tl.constexpr,
):  # fmt: skip
    """Each program takes some heads of one token. A token's first program also caches its key."""
    token = tl.program_id(0).to(tl.int64)
    dim, pair = tl.arange(0, NOPE_DIMS)[None, :], tl.arange(0, COLUMNS)[None, :]
    rotation = cos_sin_cache + tl.load(positions + token).to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(rotation, pair < PAIRS), tl.load(rotation + PAIRS, pair < PAIRS)

    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    query = joined + (token * HEADS + head) * (NOPE_DIM + 2 * PAIRS)
    copied, rotated = (head < HEADS) & (dim < NOPE_DIM), (head < HEADS) & (pair < PAIRS)
    source = q_nope + token * nope_token_stride + head * nope_head_stride
    tl.store(query + dim, tl.load(source + dim, copied), copied)
    source = q_rope + token * rope_token_stride + head * rope_head_stride
    first, second = _rotated(source, pair, rotated, cos, sin, PAIRS, INTERLEAVED)
    tl.store(query + NOPE_DIM + pair, first, rotated)
    tl.store(query + NOPE_DIM + PAIRS + pair, second, rotated)

    slot = tl.load(slots + token).to(tl.int64)
    if (tl.program_id(1) == 0) & (slot >= 0):
        at = tl.arange(0, LATENT_DIMS)[None, :]
        latent = _normalised(k_nope + token * k_nope_stride, at, norm, eps, LATENT_DIM)
        key = k_rope + token * k_rope_stride
        one, other = _rotated(key, pair, pair < PAIRS, cos, sin, PAIRS, INTERLEAVED)
        entry = cache + slot * (LATENT_DIM + 2 * PAIRS)
        # The latent is also the value, so a NaN or infinity in it moves to the rotary key.
        one += tl.sum(nan_unless_finite(latent))
        store_entry(entry + at, zero_unless_finite(latent), at < LATENT_DIM, FLOAT8)
        store_entry(entry + LATENT_DIM + pair, one, pair < PAIRS, FLOAT8)
        store_entry(entry + LATENT_DIM + PAIRS + pair, other, pair < PAIRS, FLOAT8)


@triton.jit
def _cache_latent(
    latents, slots, norm, cache, stride, eps,
    LATENT_DIM: tl.constexpr, LATENT_DIMS: tl.constexpr, FLOAT8: tl.constexpr,
):  # fmt: skip
    """Without a rotary key, a NaN stays in the latent. Sparse attention loads no unseen latent."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    at = tl.arange(0, LATENT_DIMS)[None, :]
    latent = _normalised(latents + token * stride, at, norm, eps, LATENT_DIM)
    store_entry(cache + slot * LATENT_DIM + at, latent, (at < LATENT_DIM) & (slot >= 0), FLOAT8)


@triton.jit
def _normalised(source, at, norm, eps, LATENT_DIM: tl.constexpr):
    latent = tl.load(source + at, at < LATENT_DIM, other=0.0).to(tl.float32)
    if norm is not None:
        latent *= tl.rsqrt(tl.sum(latent * latent, 1)[:, None] / LATENT_DIM + eps)
        latent *= tl.load(norm + at, at < LATENT_DIM, other=0.0).to(tl.float32)
    return latent


@triton.jit
def _rotated(source, pair, live, cos, sin, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    at = source + (2 * pair if INTERLEAVED else pair)
    first = tl.load(at, live).to(tl.float32)
    second = tl.load(at + (1 if INTERLEAVED else PAIRS), live).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


def plan_latent_attention(
    batch: Batch, trial: Tiling | None = None, expand: bool = True
) -> AttendLatent:
    """`trial` replaces the absorbed form's tiling. Without `expand`, prompts take that form too."""
    return _LatentAttention(batch, trial, expand)


class _LatentAttention:
    def __init__(self, batch: Batch, trial: Tiling | None, expand: bool) -> None:
        self._batch = batch
        self._trial = trial
        self._expand = expand
        self._selected: Tensor | None = None
        self._attention = PagedAttention(batch, trial)
        """The plan for the last selection, which the layers that share an indexer pass again."""
        self._prompts: dict[HeadSizes, tuple[LongPrompts, PagedAttention]] = {}

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float,
        latent_dim: int,
        selected: Tensor | None = None,
        kv_b_proj: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        if selected is not self._selected:
            batch = self._batch if selected is None else sequence_per_token(self._batch, selected)
            self._selected = selected
            self._attention = PagedAttention(batch, self._trial)
        spec = AttentionSpec(scale=scale)
        if kv_b_proj is None:
            return self._attention.run(queries, cache, spec, None, 1, latent_dim, lse=lse)

        queries = queries.contiguous()
        heads, key_and_value, _ = kv_b_proj.shape
        rope_dim = cache.shape[1] - latent_dim
        nope_dim = queries.shape[2] - rope_dim
        sizes = HeadSizes(heads, latent_dim, nope_dim, rope_dim, key_and_value - nope_dim)
        prompts, attention = self._split_off_long_prompts(queries, sizes)
        is_absorbed = None if prompts is None else prompts.is_absorbed

        absorbed = multiply_heads(queries, kv_b_proj[:, :nope_dim].mT, is_absorbed)
        latents = attention.run(absorbed, cache, spec, None, 1, latent_dim, lse=lse)
        values = multiply_heads(latents, kv_b_proj[:, nope_dim:], is_absorbed)
        if prompts is not None:
            prompts.attend(queries, cache, kv_b_proj, scale, values, lse)
        return values

    def _split_off_long_prompts(
        self, queries: Tensor, sizes: HeadSizes
    ) -> tuple[LongPrompts | None, PagedAttention]:
        """Return the long prompts, if the step may have any, and the attention for all else."""
        tile = prompt_tile(gpu_of(queries.device), sizes, queries.dtype)
        may_expand = self._expand and self._selected is None
        if not may_expand or tile is None or len(queries) < sizes.min_expanded_tokens:
            return None, self._attention
        if sizes not in self._prompts:
            prompts = LongPrompts(self._batch, sizes, tile, queries.itemsize)
            self._prompts[sizes] = prompts, PagedAttention(prompts.others, self._trial)
        return self._prompts[sizes]


def sequence_per_token(batch: Batch, selected: Tensor) -> Batch:
    """Express sparse attention as dense: each token is a sequence of its selected keys."""
    tokens, top_k = selected.shape
    slots = torch.empty_like(selected)
    rows, starts, lengths = (selected.new_empty(size) for size in (tokens, tokens + 1, tokens))
    launch(
        _list_selected_slots, (tokens,),
        selected, batch.positions, batch.rows, batch.query_start_loc, batch.block_table,
        slots, rows, starts, lengths,
        len(batch.rows), batch.block_table.stride(0), batch.held_block_bits, batch.shard.rank,
        TOP_K=top_k, SHARDS=batch.shard.size, BLOCK=power_of_two(top_k),
    )  # fmt: skip
    return Batch(batch.tokens, batch.positions, batch.slot_mapping, rows, starts, lengths, slots, 1)


@triton.jit(do_not_specialize=["sequences", "table_stride", "block_bits", "shard"])
def _list_selected_slots(
    selected, positions, rows, starts, table, slots, new_rows, new_starts, new_lengths,
    sequences, table_stride, block_bits, shard,
    TOP_K: tl.constexpr, SHARDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, real = tl.program_id(0), tl.load(starts + sequences)
    choice = tl.arange(0, BLOCK)
    at = token.to(tl.int64) * TOP_K + choice
    chosen = tl.load(selected + at, choice < TOP_K, other=0)
    seen = (choice < TOP_K) & (chosen <= tl.load(positions + token))
    listed = choice < TOP_K
    if SHARDS > 1:  # list only the keys that the rank holds, with no gaps
        seen &= chosen % SHARDS == shard
        chosen //= SHARDS
        at = token.to(tl.int64) * TOP_K + tl.cumsum(seen.to(tl.int32), 0) - 1
        listed = seen
    tl.store(new_rows + token, token)
    tl.store(new_lengths + token, tl.sum(seen.to(tl.int32), 0))
    tl.store(new_starts + token + 1, tl.minimum(token + 1, real))
    if token == 0:
        tl.store(new_starts, 0)
    if token < real:
        blocks = table + row_of(token, rows, starts, sequences) * table_stride
        chosen = tl.where(seen, chosen, 0)
        tl.store(slots + at, slots_of(blocks, chosen, block_bits), listed)
