"""Paged attention. An encoder's keys and values go to a temporary cache of one layer."""

import dataclasses
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.shapes.attention import AttentionShape, RopeAndCacheShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.norm import norm_weight
from aioinfer.layers.parameters import Recipe, derive
from aioinfer.layers.rope import RopeSpec
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.parallel import Heads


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
    ) -> None:
        """`sinks` has a float32 logit for each of the rank's heads, which joins its softmax.

        `cache` is given to a layer that shares an earlier layer's KV cache.
        """
        queries = len(heads.queries.own)
        kv = len(heads.kv.own)
        self._entry = 2, kv, head_dim
        if cache is None and spec.causal:
            cache = b.cache(PagedSpec(self._entry, b.cache_dtype, spec.window))
        self.cache = cache
        self._spec = spec
        self._head_dim = head_dim
        self._sinks = sinks
        self._cos_sin_cache = None if rope is None else b.rope(rope)
        self._axes = None
        if rope is not None and rope.axes:
            self._axes = b.constant("mrope_axes", partial(torch.tensor, rope.axes, device=b.device))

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
            heads=queries, kv_heads=kv, head_dim=head_dim, spec=spec, sinks=sinks is not None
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
        b.uses(self._attention_shape, self._rope_shape)

    def store(self, qkv: Tensor, ctx: ForwardContext) -> tuple[Tensor, LayerCache]:
        """Cache the keys and values. Return the rotated queries, and the layer's cache."""
        if self.cache is None:
            own = LayerCache(0, (qkv.new_empty((len(qkv), *self._entry)),))
        else:
            own = ctx.caches[self.cache]
        qkv = qkv.view(qkv.shape[0], -1, self._head_dim)
        if self._qkv_factors is not None:
            qkv = qkv * self._qkv_factors
        batch, cos_sin = self._rotations(ctx.batches[own.group], ctx)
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
        output = attend(queries, cache, self._spec, self._sinks)
        if self._spec.whole_images and batch.images and (spans := batch.images.spans):
            both_ways = replace(self._spec, causal=False)
            attend = ctx.attend_within_images(self._attention_shape, own.group)
            output[spans.tokens] = attend(queries[spans.tokens], cache, both_ways, self._sinks)
        output = output.flatten(1)
        return output if self._v_scale is None else output.mul_(self._v_scale)

    def _rotations(self, batch: Batch, ctx: ForwardContext) -> tuple[Batch, Tensor | None]:
        """The batch and the RoPE table. For M-RoPE, the table has a row for each of the step's
        tokens."""
        table = self._cos_sin_cache
        images = batch.images
        if table is None or self._axes is None or images is None or images.rope_offsets is None:
            return batch, table
        axes = self._axes
        offsets = images.rope_offsets

        def gather() -> tuple[Tensor, Tensor]:
            positions = batch.positions[:, None] + offsets[:, axes]
            rows = torch.arange(len(positions), device=table.device).int()
            return rows, table.gather(0, positions.long()[:, None].expand(-1, 2, -1))

        rows, cos_sin = ctx.once((Attention, id(table)), gather)
        return dataclasses.replace(batch, positions=rows), cos_sin


def _scale_qk_norm(weights: Tensor, k_scale: float) -> Tensor:
    return torch.stack([weights[0] * k_scale, weights[1] / k_scale])


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv_proj: Module
    attn: Module
    o_proj: Module

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x, ctx), ctx), ctx)
