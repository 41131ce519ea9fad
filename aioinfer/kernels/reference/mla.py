"""Latent attention, and the indexer that chooses the keys for its sparse form."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.mla import AttendLatent, Parts, Select, selection_size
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
    real = int(batch.query_start_loc[-1])
    entries = torch.cat([latent, rotated(keys.rope[:, None])[:, 0]], -1)[:real]
    largest = torch.finfo(cache.dtype).max  # torch's own cast may overflow to NaN or infinity
    cache[batch.slot_mapping[:real]] = entries.clamp_(-largest, largest).to(cache.dtype)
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
    ) -> Tensor:
        # If no token has more keys than `top_k`, the selection is every key.
        if selected is None or int(batch.seq_lens.max()) <= selected.shape[1]:
            attention = dense
        else:
            attention = PagedAttention(sequence_per_token(batch, selected))
        spec = AttentionSpec(scale=scale)
        if kv_b_proj is None:
            return attention.run(queries, cache, spec, None, latent_dim)
        nope_dim = queries.shape[2] - (cache.shape[1] - latent_dim)
        absorbed = queries[..., :nope_dim].transpose(0, 1) @ kv_b_proj[:, :nope_dim]
        queries = torch.cat([absorbed.transpose(0, 1), queries[..., nope_dim:]], -1)
        latents = attention.run(queries, cache, spec, None, latent_dim)
        return (latents.transpose(0, 1) @ kv_b_proj[:, nope_dim:].mT).transpose(0, 1)

    return attend


def sequence_per_token(batch: Batch, selected: Tensor) -> Batch:
    """Express sparse attention as dense: each token is a sequence of its selected keys."""
    real = int(batch.query_start_loc[-1])
    rows = batch.rows.repeat_interleave(batch.query_start_loc.diff())
    positions = torch.minimum(selected[:real], batch.positions[:real, None])
    slots = batch.entry_slots(rows[:, None], positions)
    starts = torch.arange(real + 1, dtype=torch.int32, device=slots.device)
    lengths = (positions == selected[:real]).sum(1, dtype=torch.int32)
    return Batch(
        batch.tokens, batch.positions, batch.slot_mapping, starts[:-1], starts, lengths, slots, 1
    )


def plan_indexer(batch: Batch) -> Select:
    spans = pairwise(batch.query_start_loc.tolist())
    sequences = list(zip(spans, batch.rows.tolist(), batch.seq_lens.tolist(), strict=True))
    device = batch.tokens.device
    tokens_per_entry = batch.tokens_per_entry

    def select(
        queries: Tensor, weights: Tensor, cache: Tensor, top_k: int, *, expand: bool = False
    ) -> Tensor:
        tokens, heads, _ = queries.shape
        seen = (batch.positions[:, None] + 1) // tokens_per_entry
        selected = torch.arange(top_k, dtype=torch.int32, device=device).repeat(tokens, 1)
        for (start, end), row, length in sequences:
            # The first token that sees over top_k entries.
            first = max(start, end - length + selection_size(top_k, tokens_per_entry))
            if first >= end:
                continue
            entries = length // tokens_per_entry
            latest_first = torch.arange(entries - 1, -1, -1, device=device)
            keys = cache.index_select(0, batch.entry_slots(row, latest_first)).float()
            step = max(1, _MAX_SCORES // (heads * entries))
            for chunk in (slice(at, min(at + step, end)) for at in range(first, end, step)):
                scores = (weights[chunk, None] @ (queries[chunk].float() @ keys.T).relu_())[:, 0]
                scores.masked_fill_(latest_first >= seen[chunk], -torch.inf)
                best = scores.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
                selected[chunk] = latest_first[best].sort().values
        if not expand:
            return selected
        with_unfinished = torch.cat([selected, seen.clamp(min=top_k)], 1)
        offsets = torch.arange(tokens_per_entry, dtype=torch.int32, device=device)
        positions = with_unfinished[..., None] * tokens_per_entry + offsets
        return positions.flatten(1)[:, :-1].contiguous()

    return select
