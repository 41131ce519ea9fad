"""Paged attention by gathering. Sequences of similar size are padded to share one SDPA call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch

_MAX_GROUP_KEYS = 8192  # bounds the memory that a group gathers, unless one sequence is longer
_SHORT_CONTEXT = 128  # below this, padding costs less than another call

Ints = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class _Group:
    """Padding repeats a sequence's last query and last key, so unwritten slots are never read."""

    tokens: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    mask: Tensor | None  # [sequences, 1, queries, keys]; None where every query sees every key


def plan_attention(batch: Batch) -> Attend:
    attention = PagedAttention(batch)

    def attend(
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        return attention.run(queries, cache, spec, sinks, queries.shape[2], lse)

    return attend


class PagedAttention:
    """One step's attention, for layers of any shape."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._groups: dict[AttentionSpec, list[_Group]] = {}

    def run(
        self,
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None,
        size: int,
        lse: Tensor | None = None,
    ) -> Tensor:
        """`size` is a value's size. A cache of two dimensions holds MLA's latents."""
        if spec not in self._groups:
            self._groups[spec] = list(_groups(self._batch, spec, queries.dtype))
        output = queries.new_empty((*queries.shape[:2], size))
        for group in self._groups[spec]:
            entries = cache.index_select(0, group.slots.view(-1)).to(queries.dtype)
            entries = entries.unflatten(0, group.slots.shape)
            if cache.dim() == 2:
                keys, values = entries[:, None], entries[:, None, :, :size]
            else:
                keys, values = entries.permute(2, 0, 3, 1, 4)
            operands = queries[group.tokens], keys, values, group.mask, spec, sinks
            if lse is None:
                output[group.tokens] = _attend(*operands)
            else:
                group_lse = lse[group.tokens]
                output[group.tokens] = _attend_eagerly(*operands, group_lse)
                lse[group.tokens] = group_lse
        return output


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """Queries and result are [sequences, queries, heads, size].

    Keys and values are [sequences, kv_heads, keys, size].
    """
    sequences, count, heads, head_dim = queries.shape
    kv_heads = keys.shape[1]
    # Given a latent, SDPA would copy it for each head.
    is_latent = keys.data_ptr() == values.data_ptr()
    if spec.soft_cap is not None or sinks is not None or (count > 1 and is_latent):
        return _attend_eagerly(queries, keys, values, mask, spec, sinks)
    # Treat the heads that share a KV head as its queries, so that it is read once.
    if count == 1:
        folded = queries.view(sequences, kv_heads, -1, head_dim)
        output = F.scaled_dot_product_attention(folded, keys, values, mask, scale=spec.scale)
        return output.reshape(sequences, 1, heads, -1)
    return F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=spec.scale, enable_gqa=True
    ).transpose(1, 2)


def _attend_eagerly(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    spec: AttentionSpec,
    sinks: Tensor | None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention that SDPA cannot express. Scores are materialized, so it goes head by head."""
    heads, kv_heads = queries.shape[2], keys.shape[1]
    output = queries.new_empty((*queries.shape[:3], values.shape[3]))
    for head in range(heads):
        kv_head = head * kv_heads // heads
        scores = queries[:, :, head].float() @ keys[:, kv_head].mT.float() * spec.scale
        if spec.soft_cap is not None:
            scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
        if mask is not None:
            scores += mask[:, 0]
        weights = scores.softmax(-1)
        if lse is not None:
            lse[:, :, head] = scores.logsumexp(-1) / math.log(2)
        if sinks is not None:
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[head])
        output[:, :, head] = weights.to(values.dtype) @ values[:, kv_head]
    return output


def _groups(batch: Batch, spec: AttentionSpec, dtype: torch.dtype) -> Iterator[_Group]:
    fields = batch.query_start_loc, batch.seq_lens, batch.rows
    starts, lengths, rows = (x.cpu().numpy().astype(np.int64) for x in fields)
    counts = np.diff(starts)
    shard = batch.shard
    # Keys are counted among those that the rank holds.
    first_keys = shard.held_below(np.maximum(lengths - counts + 1 - (spec.window or lengths), 0))
    end_keys = shard.held_below(lengths)
    per_block = batch.block_size // shard.size

    def on_device(array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(batch.tokens.device)

    for members in _similar_sizes(counts, end_keys - first_keys):
        count, length = counts[members, None], lengths[members, None]
        first_key, end_key = first_keys[members, None], end_keys[members, None]
        offsets = np.minimum(np.arange(count.max()), count - 1)
        keys = first_key + np.arange((end_key - first_key).max())
        visible = _visible(length - count + offsets, shard.entry(keys), length, spec)

        index, offset = np.divmod(np.minimum(keys, end_key - 1), per_block)
        blocks = batch.block_table[on_device(rows[members, None]), on_device(index)]
        yield _Group(
            tokens=on_device(starts[members, None] + offsets),
            slots=blocks * per_block + on_device(offset),
            mask=None if visible.all() else torch.where(on_device(visible), 0, -np.inf).to(dtype),
        )


def _similar_sizes(counts: Ints, contexts: Ints) -> Iterator[Ints]:
    """Yield groups of sequences whose query and key counts are within a factor of two."""
    query_class = np.frexp(counts - 1)[1]
    key_class = np.frexp(np.maximum(contexts, _SHORT_CONTEXT) - 1)[1]
    classes = np.where((counts > 0) & (contexts > 0), query_class * 64 + key_class, -1)
    for size_class in np.unique(classes[classes >= 0]):
        members = np.flatnonzero(classes == size_class)
        max_members = max(1, _MAX_GROUP_KEYS // int(contexts[members].max()))
        for start in range(0, len(members), max_members):
            yield members[start : start + max_members]


def _visible(queries: Ints, keys: Ints, length: Ints, spec: AttentionSpec) -> NDArray[np.bool_]:
    """Return the attention mask for query positions [sequences, queries] and key positions."""
    queries, keys = queries[:, None, :, None], keys[:, None, None, :]
    visible = keys <= queries if spec.causal else keys < length[:, None, None]
    if spec.window is not None:
        visible = visible & (keys > queries - spec.window) & (keys <= queries + spec.ahead)
    return visible
