"""Latent attention, and the indexer that chooses the keys for its sparse form."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.mla import AttendLatent, Parts, Select, expand_entries, selection_size
from aioinfer.kernels.reference.attention import PagedAttention

_MAX_SCORES = 1 << 25  # the most scores that the indexer holds at once, over all its heads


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
    def rotated(x: Tensor) -> Tensor:
        if cos_sin_cache is None:
            return x
        cos, sin = cos_sin_cache.index_select(0, batch.positions).chunk(2, 1)
        first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    latent = keys.nope.float()
    if norm is not None:
        latent = F.rms_norm(latent, norm.shape, norm.float(), eps)
    entries = torch.cat([latent, rotated(keys.rope[:, None])[:, 0]], -1)
    largest = torch.finfo(cache.dtype).max  # torch's own cast may overflow to NaN or infinity
    is_held = batch.slot_mapping >= 0
    cache[batch.slot_mapping[is_held]] = entries[is_held].clamp_(-largest, largest).to(cache.dtype)
    return torch.cat([queries.nope, rotated(queries.rope).to(queries.rope.dtype)], -1)


def plan_latent_attention(batch: Batch) -> AttendLatent:
    dense = PagedAttention(batch)

    def attend(
        queries: Tensor,
        cache: Tensor,
        scale: float,
        latent_dim: int,
        selected: Tensor | None = None,
        kv_b_proj: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        # If no token has more keys than `top_k`, the selection is every key.
        if selected is None or int(batch.seq_lens.max()) <= selected.shape[1]:
            attention = dense
        else:
            attention = PagedAttention(sequence_per_token(batch, selected))
        spec = AttentionSpec(scale=scale)
        if kv_b_proj is None:
            return attention.run(queries, cache, spec, None, latent_dim, lse)
        nope_dim = queries.shape[2] - (cache.shape[1] - latent_dim)
        absorbed = queries[..., :nope_dim].transpose(0, 1) @ kv_b_proj[:, :nope_dim]
        queries = torch.cat([absorbed.transpose(0, 1), queries[..., nope_dim:]], -1)
        latents = attention.run(queries, cache, spec, None, latent_dim, lse)
        return (latents.transpose(0, 1) @ kv_b_proj[:, nope_dim:].mT).transpose(0, 1)

    return attend


def sequence_per_token(batch: Batch, selected: Tensor) -> Batch:
    """Express sparse attention as dense: each token is a sequence of its selected keys."""
    real = int(batch.query_start_loc[-1])
    rows = batch.rows.repeat_interleave(batch.query_start_loc.diff())
    shard = batch.shard
    selected = selected[:real]
    is_seen = selected <= batch.positions[:real, None]
    if shard.size > 1:
        is_seen &= selected % shard.size == shard.rank
        is_seen, order = is_seen.sort(descending=True, stable=True)
        selected = selected.gather(1, order) // shard.size
    slots = batch.entry_slots(rows[:, None], selected * is_seen)
    starts = torch.arange(real + 1, dtype=torch.int32, device=slots.device)
    lengths = is_seen.sum(1, dtype=torch.int32)
    return Batch(
        batch.tokens, batch.positions, batch.slot_mapping, starts[:-1], starts, lengths, slots, 1
    )


def plan_indexer(batch: Batch) -> Select:
    spans = pairwise(batch.query_start_loc.tolist())
    sequences = list(zip(spans, batch.rows.tolist(), batch.seq_lens.tolist(), strict=True))
    device = batch.tokens.device
    tokens_per_entry = batch.tokens_per_entry
    shard = batch.shard

    def select(
        queries: Tensor, weights: Tensor, cache: Tensor, top_k: int, *, expand: bool = False
    ) -> Tensor:
        tokens, heads, _ = queries.shape
        seen = (batch.positions[:, None] + 1) // tokens_per_entry
        # A token that sees at most top_k entries has no scores, and prefers the earliest entries.
        entries = shard.entry(torch.arange(top_k, device=device))
        candidates: Tensor = ((-entries << 32) + entries).repeat(tokens, 1)
        for (start, end), row, length in sequences:
            first = max(start, end - length + selection_size(top_k, tokens_per_entry))
            if first >= end:
                continue
            num_held = shard.held_below(length // tokens_per_entry)
            held = torch.arange(max(num_held, top_k), device=device)
            entries = shard.entry(held)
            keys = cache.index_select(0, batch.entry_slots(row, held[:num_held])).float()
            step = max(1, _MAX_SCORES // (heads * len(held)))
            for chunk in (slice(at, min(at + step, end)) for at in range(first, end, step)):
                scores = (weights[chunk, None] @ (queries[chunk].float() @ keys.T).relu_())[:, 0]
                ordered = F.pad(_ordered(scores), (0, len(held) - num_held))
                ranked = (ordered.masked_fill_(entries >= seen[chunk], -(2**31)) << 32) + entries
                # A token that sees too few entries is padded with the earliest unseen ones.
                is_spare = (entries >= seen[chunk]) & (held >= top_k)
                best = ranked.masked_fill(is_spare, -(2**63)).topk(top_k, sorted=False).indices
                candidates[chunk] = ranked.gather(1, best.sort().values)
        if shard.size > 1:
            return candidates
        return expand_entries(candidates.int(), batch) if expand else candidates.int()

    return select


def _ordered(scores: Tensor) -> Tensor:
    """Integers of 32 bits, as int64, that sort like the float32 scores."""
    bits = scores.view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
