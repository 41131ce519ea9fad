"""The indexer of Qwen's sparse attention (QSA), which scores the mean keys of runs of tokens."""

import torch
from msgspec import Struct
from torch import Tensor

from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.shapes.mla import IndexerShape
from aioinfer.kernels.shapes.sparse_attention import NormAndRotateShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.compressor import Compressor
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.context_parallel import ShardedTopK
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.norm import norm_weight
from aioinfer.layers.rope import RopeSpec
from aioinfer.layers.rotations import Rotations
from aioinfer.specs.parallel import Shard


class PooledIndexerSpec(Struct, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    top_k: int
    """The number of runs that a token attends to, beside its own unfinished run."""
    tokens_per_entry: int


class PooledIndexer:
    """Picks the keys that each token attends to. Every rank of a stage makes the same choice."""

    def __init__(
        self,
        b: Builder,
        hidden: int,
        spec: PooledIndexerSpec,
        rope: RopeSpec,
        eps: float,
        shard: Shard,
    ) -> None:
        head_dim = spec.head_dim
        rotary_dim = 2 * len(rope.frequencies)
        outputs = "index_qk_proj", (spec.heads + 1) * head_dim
        self._qk_proj = ColumnParallelLinear(b, hidden, outputs)
        self._q_norm = b.hold(norm_weight(b / "q_layernorm", head_dim, offset=1.0))
        self._rotations = Rotations(b, rope)
        self._carries_rotation = bool(rope.axes)
        pooling = Pooling(
            size=head_dim,
            tokens_per_entry=spec.tokens_per_entry,
            norm_eps=eps,
            rope_dim=rotary_dim,
            carries_rotation=self._carries_rotation,
        )
        weights = CompressorWeights(
            norm=b.hold(norm_weight(b / "k_layernorm", head_dim, offset=1.0)),
            cos_sin_cache=None if self._carries_rotation else b.rope(rope),
        )
        self._compressor = Compressor(b, pooling, weights, indexer=True, shard=shard)
        self._spec = spec
        self._eps = eps
        self._query_shape = NormAndRotateShape(
            heads=spec.heads, head_dim=head_dim, rotary_dim=rotary_dim
        )
        shape = IndexerShape(
            heads=spec.heads,
            head_dim=head_dim,
            top_k=spec.top_k,
            tokens_per_entry=spec.tokens_per_entry,
            expand=True,
            shards=shard.size,
        )
        self._select = ShardedTopK(b, shape)
        b.uses(self._query_shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Return each token's positions to attend to. Scores need no scale to be compared."""
        spec = self._spec
        heads = self._qk_proj(x, ctx).unflatten(1, (-1, spec.head_dim))
        rows, cos_sin = self._rotations(ctx)
        queries = ctx.kernels[self._query_shape].norm_and_rotate(
            heads[:, :-1], rows, cos_sin, self._q_norm, self._eps
        )
        keys = heads[:, -1]
        if self._carries_rotation:
            rotation = ctx.once((PooledIndexer, "rotation"), lambda: cos_sin[rows].to(x.dtype))
            keys = torch.cat([keys, rotation.flatten(1)], 1)
        own = self._compressor(keys, ctx)
        weights = ctx.once(
            (PooledIndexer, "weights"), lambda: x.new_ones(queries.shape[:2], dtype=torch.float32)
        )
        return self._select(queries, weights, own, ctx)
