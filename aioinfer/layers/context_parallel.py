"""Decode context parallelism (DCP): ranks that would hold the same cache each hold a shard of it.

The ranks of a DCP group share a KV head, and have different query heads. They gather each other's
queries, and each attends with all of those to its own shard. An all-to-all then brings every head's
partial results back to the head's rank, which merges them by their log-sum-exp.

Tokens are dealt out one at a time (see `Shard`), so the ranks have equal work at any length. Every
transfer's size depends only on the step's tokens, so a CUDA graph holds prefills and decodes alike.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.batch import LayerCache
from aioinfer.kernels.mla import expand_entries
from aioinfer.kernels.shapes.context_parallel import MergeAttentionShape, MergeCandidatesShape
from aioinfer.kernels.shapes.mla import IndexerShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.specs.parallel import Shard


class ShardedAttention:
    """Calls an attention kernel on a cache that may be sharded, as if the rank held all of it."""

    def __init__(
        self, b: Builder, shard: Shard, heads: int, value_dim: int, sinks: Tensor | None = None
    ) -> None:
        """`heads` is the number of the rank's own query heads."""
        self.heads = heads * shard.size
        """The query heads that the kernel gets."""
        self.kernel_sinks = sinks if shard.size == 1 else None
        """The sinks that the kernel gets. With several shards, sinks join in the merge instead."""
        self._sinks = sinks
        self._collectives = b.collectives
        self._shape = None
        if shard.size > 1:
            self._shape = MergeAttentionShape(
                shards=shard.size, heads=heads, value_dim=value_dim, sinks=sinks is not None
            )
            b.uses(self._shape)

    def __call__(
        self, ctx: ForwardContext, attend: Callable[..., Tensor], queries: Tensor, *operands: object
    ) -> Tensor:
        """Return `attend(queries, *operands)` over all shards, for the rank's own heads."""
        if (shape := self._shape) is None:
            return attend(queries, *operands)
        queries = self._collectives.dcp_all_gather(queries).transpose(0, 1).flatten(1, 2)
        lse = queries.new_full(queries.shape[:2], -torch.inf, dtype=torch.float32)
        output = attend(queries, *operands, lse=lse)

        parts = shape.empty_parts(output, len(queries))
        for by_rank, result in zip(shape.split_parts(parts), (output, lse), strict=True):
            by_rank.copy_(result.unflatten(1, (shape.shards, -1)).transpose(0, 1))
        outputs, lse = shape.split_parts(self._collectives.dcp_all_to_all(parts))
        return ctx.kernels[shape].merge_attention(outputs, lse, self._sinks)


class ShardedTopK:
    """Calls an indexer's kernel on a cache that may be sharded, as if the rank held all of it.

    The best k entries are among the shards' own best k. Each rank merges those candidates for its
    share of the tokens, which moves far fewer bytes than gathering all candidates everywhere.
    """

    def __init__(self, b: Builder, shape: IndexerShape) -> None:
        self._shape = shape
        self._merge_shape = MergeCandidatesShape(shards=shape.shards, top_k=shape.top_k)
        self._collectives = b.collectives
        b.uses(shape)
        if shape.shards > 1:
            b.uses(self._merge_shape)

    def __call__(
        self, queries: Tensor, weights: Tensor, cache: LayerCache, ctx: ForwardContext
    ) -> Tensor:
        """Return each token's selected positions. Every rank gets the same result."""
        shape = self._shape
        select = ctx.plan(ctx.kernels[shape].plan_indexer, cache.group)
        if shape.shards == 1:
            return select(queries, weights, cache.tensors[0], shape.top_k, expand=shape.expand)
        candidates = select(queries, weights, cache.tensors[0], shape.top_k)
        tokens = len(queries)
        if padding := -tokens % shape.shards:
            candidates = F.pad(candidates, (0, 0, 0, padding))
        received = self._collectives.dcp_all_to_all(candidates.unflatten(0, (shape.shards, -1)))
        merged = ctx.kernels[self._merge_shape].merge_candidates(received)
        selected = self._collectives.dcp_all_gather(merged).flatten(0, 1)[:tokens]
        return expand_entries(selected, ctx.batches[cache.group]) if shape.expand else selected
