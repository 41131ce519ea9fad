"""Attention from a decoder's tokens to an encoder's output, whose keys and values are paged."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.specs.cache import PagedSpec


class CrossAttention:
    """`store` fills a sequence's cache once, outside any graph. Every step then only reads it."""

    def __init__(
        self,
        b: Builder,
        heads: int,
        head_dim: int,
        encoder_tokens: int,
        projections: Sequence[Module],
    ) -> None:
        """`heads` are the rank's. `projections` give q, then k and v together, then the output."""
        self._q_proj, self._kv_proj, self._o_proj = projections
        entry = 2, heads, head_dim
        self.cache = b.cache(PagedSpec(entry, b.cache_dtype, encoder_tokens=encoder_tokens))
        self._encoder_tokens = encoder_tokens
        self._spec = AttentionSpec(scale=head_dim**-0.5, causal=False, rope=None)
        self._shape = AttentionShape(
            heads=heads, kv_heads=heads, head_dim=head_dim, spec=self._spec
        )
        b.uses(self._shape)

    def store(self, encoded: Tensor, slots: Tensor, ctx: ForwardContext) -> None:
        """Cache the keys and values of the encoder's output, in the given slots."""
        write_entries(ctx.caches[self.cache].tensors[0], slots, self._kv_proj(encoded, ctx))

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        own = ctx.caches[self.cache]
        backend = ctx.kernels[self._shape].plan_attention

        def plan() -> Attend:
            return backend(self._over_encoder_tokens(ctx.batches[own.group]))

        attend = ctx.once((backend, own.group), plan)
        queries = self._q_proj(x, ctx).view(len(x), self._shape.heads, -1)
        return self._o_proj(attend(queries, own.tensors[0], self._spec, None).flatten(1), ctx)

    def _over_encoder_tokens(self, batch: Batch) -> Batch:
        """The batch with each sequence as long as the encoder's output. Padding stays empty."""
        lengths = batch.seq_lens.clamp(max=1) * self._encoder_tokens
        return dataclasses.replace(batch, seq_lens=lengths)


def write_entries(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """`cache[slots] = entries`, for entries that are flat, and a cache of any type."""
    if cache.dtype != entries.dtype:  # torch's own cast may overflow to NaN or infinity
        largest = torch.finfo(cache.dtype).max
        entries = entries.clamp(-largest, largest).to(cache.dtype)
    cache.flatten(1).view(torch.int32).index_copy_(0, slots, entries.view(torch.int32))
