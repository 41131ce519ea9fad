"""DeepSeek V4's attention: a short sliding window, and the whole context in compressed form.

A layer with compressed sparse attention (CSA) keeps an entry for every 4 tokens, and an indexer
picks the entries that a token attends to. A layer with heavily compressed attention (HCA) keeps one
for every 128, and attends to all. Heads are cut among a stage's ranks, and each rank holds the
whole cache. Tensors have the publisher's names.
"""

import torch
from msgspec import Struct
from torch import Tensor

from aioinfer.kernels.batch import LayerCache
from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.shapes.compressed_attention import CompressedAttentionShape, RopeHeadsShape
from aioinfer.kernels.shapes.mla import IndexerShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.compressor import Compressor
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.parallel import Heads, Split


class EntryIndexerSpec(Struct, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    top_k: int


class CompressedAttentionSpec(Struct, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    output_rank: int
    """Each group of heads is projected to this many values, before one projection of them all."""
    window: int
    rope: RopeSpec
    norm_eps: float
    tokens_per_entry: int | None = None
    """None for a layer that has only the window."""
    indexer: EntryIndexerSpec | None = None
    """Given for CSA, whose entries also overlap."""

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)


class CompressedAttention:
    def __init__(self, b: Builder, hidden: int, spec: CompressedAttentionSpec) -> None:
        heads = b.split_heads(spec.heads, spec.output_groups)
        head_dim = spec.head_dim
        self._spec = spec
        self._down = ColumnParallelLinear(b, hidden, ("wq_a", spec.query_rank), ("wkv", head_dim))
        self._q_norm = RMSNorm(b / "q_norm", spec.query_rank, spec.norm_eps)
        self._wq_b = ColumnParallelLinear(
            b, spec.query_rank, ("wq_b", heads.queries.times(head_dim))
        )
        self._weights = SharedKVWeights(
            kv_norm=b.param("kv_norm.weight", head_dim, dtype=torch.float32),
            sinks=b.param("attn_sink", heads.queries, dtype=torch.float32),
            cos_sin_cache=b.rope(spec.rope),
            norm_eps=spec.norm_eps,
        )
        self._output = _GroupedOutput(b, hidden, spec, heads)
        self._cache = b.cache(PagedSpec((head_dim,), b.cache_dtype, spec.window))
        self._compressor = self._indexer = None
        if spec.tokens_per_entry is not None:
            self._compressor = _GatedCompressor(b / "compressor", hidden, spec, head_dim, False)
        if spec.indexer is not None:
            self._indexer = _Indexer(b / "indexer", hidden, spec, spec.indexer)
        self._shape = CompressedAttentionShape(
            heads=len(heads.queries.own),
            head_dim=head_dim,
            rope_dim=spec.rope_dim,
            window=spec.window,
            tokens_per_entry=spec.tokens_per_entry,
            top_k=spec.indexer.top_k if spec.indexer else None,
        )
        b.uses(self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        spec = self._spec
        q_latent, kv = self._down(x, ctx).split([spec.query_rank, spec.head_dim], -1)
        q_latent, _ = self._q_norm(q_latent, None, ctx)
        entries = None
        if self._compressor is not None:
            compressed = self._compressor(x, ctx)
            selected = None if self._indexer is None else self._indexer(x, q_latent, ctx)
            entries = Entries(ctx.batches[compressed.group], compressed.tensors[0], selected)
        own = ctx.caches[self._cache]
        window = Window(ctx.batches[own.group], own.tensors[0], spec.window)
        queries = self._wq_b(q_latent, ctx).view(len(x), -1, spec.head_dim)
        attend = ctx.kernels[self._shape].compressed_attention
        return self._output(attend(queries, kv, self._weights, window, entries).flatten(1), ctx)


class _GroupedOutput:
    """`wo_a`, which has a block of rows for each group of heads, and then `wo_b`.

    If ranks outnumber the groups, each has part of one group's heads. Both projections are linear,
    so the one all-reduce also adds up those parts.
    """

    def __init__(
        self, b: Builder, hidden: int, spec: CompressedAttentionSpec, heads: Heads
    ) -> None:
        groups = heads.kv
        per_group = spec.heads // groups.size
        first = heads.queries.own.start % per_group
        own_heads = Split(per_group, range(first, first + min(per_group, len(heads.queries.own))))
        inputs = own_heads.times(spec.head_dim)
        self._wo_a = []
        for group in groups.own:
            rows = Split(groups.size, range(group, group + 1)).times(spec.output_rank)
            self._wo_a.append(Linear(b, b.projection([("wo_a", rows)], inputs), None))
        self._wo_b = RowParallelLinear(b, "wo_b", groups.times(spec.output_rank), hidden)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        by_group = zip(self._wo_a, x.chunk(len(self._wo_a), 1), strict=True)
        parts = [wo_a(heads, ctx) for wo_a, heads in by_group]
        return self._wo_b(torch.cat(parts, 1) if len(parts) > 1 else parts[0], ctx)


class _GatedCompressor:
    def __init__(
        self, b: Builder, hidden: int, spec: CompressedAttentionSpec, size: int, indexer: bool
    ) -> None:
        assert spec.tokens_per_entry is not None
        pooling = Pooling(
            size=size,
            tokens_per_entry=spec.tokens_per_entry,
            gated=True,
            overlap=spec.indexer is not None,
            norm_eps=spec.norm_eps,
            rope_dim=spec.rope_dim,
            rope_trailing=True,
        )
        channels = pooling.channels
        self._projection = ColumnParallelLinear(b, hidden, ("wkv", channels), ("wgate", channels))
        weights = CompressorWeights(
            position_bias=b.param("ape", spec.tokens_per_entry, channels, dtype=torch.float32),
            norm=b.param("norm.weight", size, dtype=torch.float32),
            cos_sin_cache=b.rope(spec.rope),
        )
        self._compressor = Compressor(b, pooling, weights, indexer)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> LayerCache:
        return self._compressor(self._projection(x, ctx), ctx)


class _Indexer:
    """Scores small compressed keys of its own. Every rank of a stage makes the same choice."""

    def __init__(
        self, b: Builder, hidden: int, attention: CompressedAttentionSpec, spec: EntryIndexerSpec
    ) -> None:
        assert attention.tokens_per_entry is not None
        heads = spec.heads
        head_dim = spec.head_dim
        self._spec = spec
        self._wq_b = ColumnParallelLinear(b, attention.query_rank, ("wq_b", heads * head_dim))
        self._weights_proj = ColumnParallelLinear(b, hidden, ("weights_proj", heads))
        self._compressor = _GatedCompressor(b / "compressor", hidden, attention, head_dim, True)
        self._cos_sin_cache = b.rope(attention.rope)
        self._rope_shape = RopeHeadsShape(
            heads=heads, head_dim=head_dim, rope_dim=attention.rope_dim
        )
        self._shape = IndexerShape(
            heads=heads,
            head_dim=head_dim,
            top_k=spec.top_k,
            tokens_per_entry=attention.tokens_per_entry,
        )
        b.uses(self._rope_shape, self._shape)

    def __call__(self, x: Tensor, q_latent: Tensor, ctx: ForwardContext) -> Tensor:
        """Scores are left unscaled, since a positive factor changes no choice."""
        spec = self._spec
        keys = self._compressor(x, ctx)
        queries = self._wq_b(q_latent, ctx).view(len(x), spec.heads, spec.head_dim)
        rope_heads = ctx.kernels[self._rope_shape].rope_heads
        queries = rope_heads(queries, ctx.batches[0].positions, self._cos_sin_cache)
        select = ctx.plan(ctx.kernels[self._shape].plan_indexer, keys.group)
        return select(queries, self._weights_proj(x, ctx).float(), keys.tensors[0], spec.top_k)
