"""Paged attention. An encoder's keys and values go to a temporary cache of one layer."""

import dataclasses
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import LayerCache
from aioinfer.kernels.shapes.attention import AttentionShape, RopeAndCacheShape
from aioinfer.kernels.shapes.sparse_attention import SparseAttentionShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.context_parallel import ShardedAttention
from aioinfer.layers.norm import norm_weight
from aioinfer.layers.parameters import Recipe, derive
from aioinfer.layers.pooled_indexer import PooledIndexerSpec
from aioinfer.layers.rope import RopeSpec
from aioinfer.layers.rotations import Rotations
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.parallel import UNSHARDED, Heads


@dataclass(frozen=True, slots=True)
class QKNorm:
    """An RMSNorm of each query head and each key head, before RoPE."""

    weights: Recipe[Tensor]  # [2, head_dim]
    eps: float

    @classmethod
    def read(
        cls,
        b: Builder,
        head_dim: int,
        eps: float,
        offset: float = 0.0,
        k_norm: Builder | None = None,
    ) -> "QKNorm":
        """`k_norm` is given where the keys' norm belongs to another layer."""
        norms = (norm_weight(x, head_dim, offset) for x in (b / "q_norm", k_norm or b / "k_norm"))
        return cls(derive(lambda *weights: torch.stack(weights), *norms), eps)


class Attention:
    """Applies RoPE to a fused [q, k, v] projection, caches its K and V, and attends."""

    def __init__(
        self,
        b: Builder,
        heads: Heads,
        head_dim: int,
        spec: AttentionSpec,
        rope: RopeSpec | None = None,
        qk_norm: QKNorm | None = None,
        sinks: Tensor | None = None,
        cache: int | None = None,
        indexer: PooledIndexerSpec | None = None,
    ) -> None:
        """`sinks` has a float32 logit for each of the rank's heads, which joins its softmax.

        `cache` is given to a layer that shares an earlier layer's KV cache. A layer with an
        `indexer` is sparse, and is called through `attend_to`.
        """
        queries = len(heads.queries.own)
        kv = len(heads.kv.own)
        self._entry = 2, kv, head_dim
        shard = UNSHARDED
        if cache is not None or spec.causal:
            shard = b.parallel.cache_shard(heads.queries.size, heads.kv.size)
        if cache is None and spec.causal:
            cache = b.cache(PagedSpec(self._entry, b.cache_dtype, spec.window, shard=shard))
        self.cache = cache
        self.shard = shard
        self._spec = spec
        self._head_dim = head_dim
        self._sharded = sharded = ShardedAttention(b, shard, queries, head_dim, sinks)
        self._rotations = None if rope is None else Rotations(b, rope)

        # A scaled cache holds keys and values divided by their scales. Queries and outputs are
        # multiplied by the scales again, as tensors, since a graph would freeze a Python number.
        scales = [] if cache is None else b.kv_scales(cache, heads.kv.size)
        self._qkv_factors = self._v_scale = self._qk_norm_weights = None
        self._qk_norm_eps = 0.0
        if qk_norm is not None:
            weights = (
                derive(_scale_qk_norm, qk_norm.weights, scales[0]) if scales else qk_norm.weights
            )
            self._qk_norm_weights = b.hold(weights)
            self._qk_norm_eps = qk_norm.eps
        if scales:
            tensor = partial(torch.tensor, dtype=b.dtype, device=b.device)

            def qkv_factors(k_scale: float, v_scale: float) -> Tensor:
                if qk_norm is not None:  # The norm would undo a factor, so its weights have it.
                    k_scale = 1.0
                return tensor([[k_scale]] * queries + [[1 / k_scale]] * kv + [[1 / v_scale]] * kv)

            self._qkv_factors = b.derived(qkv_factors, *scales)
            self._v_scale = b.derived(lambda _, v_scale: tensor([v_scale]), *scales)
        self._attention_shape = AttentionShape(
            heads=sharded.heads,
            kv_heads=kv,
            head_dim=head_dim,
            spec=spec,
            sinks=sharded.kernel_sinks is not None,
            shards=shard.size,
        )
        self._rope_shape = RopeAndCacheShape(
            heads=queries,
            kv_heads=kv,
            head_dim=head_dim,
            rotary_dim=0 if rope is None else 2 * len(rope.frequencies),
            qk_norm=qk_norm is not None,
            float32_norm=self._qk_norm_weights is not None
            and self._qk_norm_weights.dtype != b.dtype,
        )
        self._sparse_shape = None
        if indexer is not None:
            self._sparse_shape = SparseAttentionShape(
                heads=sharded.heads,
                kv_heads=kv,
                head_dim=head_dim,
                top_k=indexer.top_k,
                tokens_per_entry=indexer.tokens_per_entry,
                shards=shard.size,
            )
        b.uses(self._sparse_shape or self._attention_shape, self._rope_shape)

    def store(self, qkv: Tensor, ctx: ForwardContext) -> tuple[Tensor, LayerCache]:
        """Cache the keys and values. Return the rotated queries, and the layer's cache."""
        if self.cache is None:
            own = LayerCache(0, (qkv.new_empty((len(qkv), *self._entry)),))
        else:
            own = ctx.caches[self.cache]
        qkv = qkv.view(qkv.shape[0], -1, self._head_dim)
        if self._qkv_factors is not None:
            qkv = qkv * self._qkv_factors
        batch = ctx.batches[own.group]
        cos_sin = None
        if self._rotations is not None:
            rows, cos_sin = self._rotations(ctx)
            batch = batch if rows is batch.positions else dataclasses.replace(batch, positions=rows)
        rope_and_cache = ctx.kernels[self._rope_shape].rope_and_cache
        queries = rope_and_cache(
            qkv, batch, cos_sin, own.tensors[0], self._qk_norm_weights, self._qk_norm_eps
        )
        return queries, own

    def __call__(self, qkv: Tensor, ctx: ForwardContext) -> Tensor:
        queries, own = self.store(qkv, ctx)
        [cache] = own.tensors
        batch = ctx.batches[own.group]
        attend = ctx.attend(self._attention_shape, own.group)
        sinks = self._sharded.kernel_sinks
        output = self._sharded(ctx, attend, queries, cache, self._spec, sinks)
        if self._spec.whole_images and batch.media and (spans := batch.media.spans):
            both_ways = replace(self._spec, causal=False)
            attend = ctx.attend_within_images(self._attention_shape, own.group)
            queries = queries[spans.tokens]
            output[spans.tokens] = self._sharded(ctx, attend, queries, cache, both_ways, sinks)
        return self._unscaled(output)

    def attend_to(self, selected: Tensor, qkv: Tensor, ctx: ForwardContext) -> Tensor:
        """Attend only to the positions that an indexer has selected for each token."""
        assert self._sparse_shape is not None
        queries, own = self.store(qkv, ctx)
        attend = ctx.plan(ctx.kernels[self._sparse_shape].plan_sparse_attention, own.group)
        output = self._sharded(ctx, attend, queries, own.tensors[0], self._spec, selected)
        return self._unscaled(output)

    def _unscaled(self, output: Tensor) -> Tensor:
        output = output.flatten(1)
        return output if self._v_scale is None else output.mul_(self._v_scale)


def _scale_qk_norm(weights: Tensor, k_scale: float) -> Tensor:
    return torch.stack([weights[0] * k_scale, weights[1] / k_scale])


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv_proj: Module
    attn: Module
    o_proj: Module

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x, ctx), ctx), ctx)
