"""DeepSeek V4's attention. Each token gathers its own keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.reference.compression import rotated, rows_of_tokens, write_entries

_MAX_GATHERED = 1 << 24  # the most values of keys that are gathered at once


def rope_heads(x: Tensor, positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
    return rotated(x.float(), cos_sin_cache[positions, None], trailing=True).to(x.dtype)


def compressed_attention(
    queries: Tensor, kv: Tensor, weights: SharedKVWeights, window: Window, entries: Entries | None
) -> Tensor:
    batch = window.batch
    head_dim = kv.shape[1]
    rotation = weights.cos_sin_cache[batch.positions]
    kv = F.rms_norm(kv.float(), (head_dim,), weights.kv_norm, weights.norm_eps)
    write_entries(window.cache, batch.slot_mapping, rotated(kv, rotation, trailing=True))
    normed = F.rms_norm(queries.float(), (head_dim,), None, weights.norm_eps)
    scaled = rotated(normed, rotation[:, None], trailing=True) * head_dim**-0.5

    latest = batch.positions[:, None] - torch.arange(window.size, device=kv.device)
    sources = [(window.cache, _slots(batch, latest, latest >= 0))]
    if entries is not None:
        finished = (batch.positions[:, None] + 1) // entries.batch.tokens_per_entry
        chosen = entries.selected
        if chosen is None:
            chosen = torch.arange(int(finished.max()), device=kv.device)
        sources.append((entries.cache, _slots(entries.batch, chosen, chosen < finished)))

    step = max(1, _MAX_GATHERED // (head_dim * sum(slots.shape[1] for _, slots in sources)))
    results = []
    for tokens in (slice(first, first + step) for first in range(0, len(kv), step)):
        keys = torch.cat([cache[slots[tokens].clamp(min=0)].float() for cache, slots in sources], 1)
        unseen = torch.cat([slots[tokens] < 0 for _, slots in sources], 1)
        keys.masked_fill_(unseen[..., None], 0)
        scores = (scaled[tokens] @ keys.mT).masked_fill_(unseen[:, None], -torch.inf)
        sinks = weights.sinks[:, None].expand(len(scores), -1, -1)
        results.append(torch.cat([sinks, scores], -1).softmax(-1)[..., 1:] @ keys)
    cos, sin = rotation[:, None].unbind(-2)
    return rotated(torch.cat(results), torch.stack([cos, -sin], -2), True).to(queries.dtype)


def _slots(batch: Batch, indices: Tensor, seen: Tensor) -> Tensor:
    """The slots of each token's keys, with -1 for those that it does not see."""
    seen = seen & (batch.slot_mapping[:, None] >= 0)
    slots = batch.entry_slots(rows_of_tokens(batch)[:, None], indices * seen)
    return slots.masked_fill_(~seen, -1)
