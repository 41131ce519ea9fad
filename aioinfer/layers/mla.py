"""Multi-head latent attention (MLA), and the indexer that makes it sparse (DeepSeek's DSA).

A token's keys and values are linear in one small latent, which is all that is cached, beside one
rotary key that the heads share. Attention runs on the latents themselves: each head's key matrix is
absorbed into its query, and its value matrix is applied to its result. On a GPU, the kernels
instead expand a long prompt's latents into keys and values, which is less work for many tokens.
"""

import torch
from msgspec import Struct
from torch import Tensor

from aioinfer.kernels.batch import LayerCache
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.mla import Parts, selection_size
from aioinfer.kernels.quantized import dequantize
from aioinfer.kernels.shapes.mla import IndexerShape, LatentAttentionShape, RopeAndCacheLatentShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.compressor import Compressor
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.context_parallel import ShardedAttention, ShardedTopK
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.norm import LayerNorm, RMSNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.parallel import Shard, Split

_INDEXER_EPS = 1e-6


class IndexerSpec(Struct, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    top_k: int
    """The number of keys that a token selects. A pooled key counts once."""
    rope_interleaved: bool = False
    tokens_per_entry: int | None = None
    """The tokens that are pooled into one key (`index_kpool`), if keys are pooled."""
    layers: frozenset[int]
    """The layers that have an indexer. Any other layer reuses the latest indexer's choice."""

    @property
    def selection_size(self) -> int:
        """The most tokens that one token attends to."""
        return selection_size(self.top_k, self.tokens_per_entry or 1)


class MLASpec(Struct, frozen=True, kw_only=True):
    heads: int
    query_rank: int | None
    """`q_lora_rank`, or None if queries are projected straight from the hidden state."""
    latent_dim: int
    nope_dim: int
    """The size of a head's query and key, without their rotary part."""
    value_dim: int
    scale: float
    norm_eps: float
    """The epsilon of the latents' norms."""
    rope: RopeSpec | None = None
    """Only sparse attention may lack RoPE."""
    rope_interleaved: bool = False
    """Whether RoPE rotates neighbouring values together (GPT-J's style), and not halves."""
    bias: bool = False
    indexer: IndexerSpec | None = None

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies) if self.rope else 0


class LatentAttention:
    """Heads are cut among a stage's ranks. Each rank computes every token's whole latent.

    Under decode context parallelism, a rank holds `kv_b_proj` for all heads of its DCP group. Ranks
    then exchange queries and values, which are a third and a quarter of their absorbed forms at
    DeepSeek's sizes, and each can still expand its own latents for a long prompt.
    """

    def __init__(self, b: Builder, hidden: int, spec: MLASpec, index: int) -> None:
        heads = b.split_heads(spec.heads, 1).queries
        queries = heads.times(spec.nope_dim + spec.rope_dim)
        latents = "kv_a_proj_with_mqa", spec.latent_dim + spec.rope_dim
        if rank := spec.query_rank:
            self._down = ColumnParallelLinear(
                b, hidden, ("q_a_proj", rank), latents, bias=spec.bias
            )
            self._q_norm = RMSNorm(b / "q_a_layernorm", rank, spec.norm_eps)
            self._q_proj = ColumnParallelLinear(b, rank, ("q_b_proj", queries))
        else:
            self._down = ColumnParallelLinear(b, hidden, latents, bias=spec.bias)
            self._q_proj = ColumnParallelLinear(b, hidden, ("q_proj", queries))
        self._latent_norm = b.param("kv_a_layernorm.weight", spec.latent_dim)
        shard = b.parallel.cache_shard(spec.heads, 1)
        self._sharded = sharded = ShardedAttention(b, shard, len(heads.own), spec.value_dim)
        first_head = heads.own.start - shard.rank * len(heads.own)
        group_heads = Split(spec.heads, range(first_head, first_head + sharded.heads))
        self._kv_b_proj = _UpProjection(b, spec, group_heads)
        self._o_proj = RowParallelLinear(
            b, "o_proj", heads.times(spec.value_dim), hidden, spec.bias
        )

        self._spec = spec
        self._cos_sin_cache = b.rope(spec.rope) if spec.rope else None
        entry = (spec.latent_dim + spec.rope_dim,)
        self._cache = b.cache(PagedSpec(entry, b.cache_dtype, shard=shard))
        self._indexer = None
        if spec.indexer is not None and index in spec.indexer.layers:
            self._indexer = Indexer(b / "indexer", hidden, spec, spec.indexer, shard)
        self._rope_shape = RopeAndCacheLatentShape(
            heads=len(heads.own),
            nope_dim=spec.nope_dim,
            latent_dim=spec.latent_dim,
            rope_dim=spec.rope_dim,
            interleaved=spec.rope_interleaved,
        )
        self._shape = LatentAttentionShape(
            heads=sharded.heads,
            latent_dim=spec.latent_dim,
            nope_dim=spec.nope_dim,
            rope_dim=spec.rope_dim,
            value_dim=spec.value_dim,
            top_k=spec.indexer.selection_size if spec.indexer else None,
            shards=shard.size,
        )
        b.uses(self._rope_shape, self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self.sharing_selection(x, None, ctx)[0]

    def sharing_selection(
        self, x: Tensor, selected: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        """Also take and return the positions that the latest indexer selected for each token."""
        spec = self._spec
        own = ctx.caches[self._cache]
        [cache] = own.tensors
        sizes = [spec.query_rank or 0, spec.latent_dim, spec.rope_dim]
        q_latent, latent, k_rope = self._down(x, ctx).split(sizes, -1)
        q_latent = self._q_norm(q_latent, None, ctx)[0] if spec.query_rank else x
        if self._indexer is not None:
            selected = self._indexer(x, q_latent, ctx)

        queries = self._q_proj(q_latent, ctx).view(len(x), -1, spec.nope_dim + spec.rope_dim)
        parts = [spec.nope_dim, spec.rope_dim]
        queries = ctx.kernels[self._rope_shape].rope_and_cache_latent(
            Parts(*queries.split(parts, -1)), Parts(latent, k_rope), ctx.batches[own.group],
            self._cos_sin_cache, cache, self._latent_norm, spec.norm_eps, spec.rope_interleaved,
        )  # fmt: skip
        values = self._sharded(ctx, self._attend, queries, selected, ctx)
        return self._o_proj(values.flatten(1), ctx), selected

    def _attend(
        self,
        queries: Tensor,
        selected: Tensor | None,
        ctx: ForwardContext,
        lse: Tensor | None = None,
    ) -> Tensor:
        spec = self._spec
        own = ctx.caches[self._cache]
        attend = ctx.plan(ctx.kernels[self._shape].plan_latent_attention, own.group)
        operands = own.tensors[0], spec.scale, spec.latent_dim, selected
        up = self._kv_b_proj
        if ctx.adapt is None:
            return attend(queries, *operands, up.weight, lse)
        q_nope, q_rope = queries.split([spec.nope_dim, spec.rope_dim], -1)
        absorbed = torch.cat([up.absorb_keys(q_nope, ctx), q_rope], -1)
        return up.to_values(attend(absorbed, *operands, None, lse), ctx)


class _UpProjection:
    """`kv_b_proj`, as a key and a value matrix for each head.

    The weight is dequantized, since no quantized kernel multiplies by a transposed matrix, head by
    head. The kernels apply it, unless a step has adapters, which give each token its own matrices.
    The methods are for such a step, and take [tokens, heads, size].
    """

    def __init__(self, b: Builder, spec: MLASpec, heads: Split) -> None:
        sizes = [spec.nope_dim, spec.value_dim]
        outputs = heads.times(sum(sizes))
        inputs = Split.whole(spec.latent_dim)
        projection = b.projection([("kv_b_proj", outputs)], inputs)
        stored, _ = b.matrix(projection)
        if b.weights is None:
            return
        dtype = b.dtype
        weight = b.derived(
            lambda x: dequantize(x, dtype)[:, : spec.latent_dim].contiguous(), stored
        )
        self.weight = weight.view(len(heads.own), sum(sizes), -1)
        self._keys, self._values = self.weight.split(sizes, 1)
        if b.adapters is not None:
            low_rank = b.adapters.low_rank(projection)
            self._down = low_rank.down[:, :, 0].flatten(0, 1)  # [slots * rank, latent_dim]
            ups = low_rank.up.flatten(0, 1).unflatten(1, (len(heads.own), -1)).transpose(0, 1)
            self._key_up, self._value_up = ups.split(sizes, -1)
            self._slots, self._rank = low_rank.up.shape[:2]

    def absorb_keys(self, queries: Tensor, ctx: ForwardContext) -> Tensor:
        by_head = queries.transpose(0, 1)
        absorbed = torch.matmul(by_head, self._keys)
        absorbed += self._own_adapter(by_head @ self._key_up.mT, ctx) @ self._down
        return absorbed.transpose(0, 1)

    def to_values(self, latents: Tensor, ctx: ForwardContext) -> Tensor:
        by_head = latents.transpose(0, 1)
        values = torch.matmul(by_head, self._values.mT)
        values += self._own_adapter(by_head @ self._down.T, ctx) @ self._value_up
        return values.transpose(0, 1)

    def _own_adapter(self, products: Tensor, ctx: ForwardContext) -> Tensor:
        """From products [heads, tokens, slots * rank] with all adapters, keep each token's own."""
        slots = ctx.batches[0].adapters
        assert slots is not None
        others = slots[:, None] != torch.arange(self._slots, device=slots.device)
        by_slot = torch.unflatten(products, -1, (self._slots, self._rank))
        return by_slot.masked_fill_(others[..., None], 0).flatten(-2)


class Indexer:
    """Scores a token's context with a few small heads, and picks the keys that it attends to.

    The indexer's weights are replicated, and every rank comes to the same choice.
    """

    def __init__(
        self, b: Builder, hidden: int, mla: MLASpec, spec: IndexerSpec, shard: Shard
    ) -> None:
        heads = spec.heads
        head_dim = spec.head_dim
        self._wq_b = ColumnParallelLinear(b, mla.query_rank or hidden, ("wq_b", heads * head_dim))
        self._wk = ColumnParallelLinear(b, hidden, ("wk", head_dim))
        self._k_norm = LayerNorm(b / "k_norm", head_dim, _INDEXER_EPS)
        self._weights_proj = ColumnParallelLinear(b, hidden, ("weights_proj", heads))
        self._cache_keys: _RotaryKeys | _PooledKeys
        if spec.tokens_per_entry is None:
            self._cache_keys = _RotaryKeys(b, mla, spec, shard)
        else:
            self._cache_keys = _PooledKeys(b, hidden, head_dim, spec.tokens_per_entry, shard)
        self._shape = IndexerShape(
            heads=heads,
            head_dim=head_dim,
            top_k=spec.top_k,
            tokens_per_entry=spec.tokens_per_entry or 1,
            expand=spec.tokens_per_entry is not None,
            shards=shard.size,
        )
        self._select = ShardedTopK(b, self._shape)

    def __call__(self, x: Tensor, q_latent: Tensor, ctx: ForwardContext) -> Tensor:
        """Scores are left unscaled, since a positive factor changes no choice."""
        shape = self._shape
        queries = self._wq_b(q_latent, ctx).view(len(x), shape.heads, shape.head_dim)
        keys, _ = self._k_norm(self._wk(x, ctx), None, ctx)
        queries, own = self._cache_keys(x, queries, keys, ctx)
        return self._select(queries, self._weights_proj(x, ctx).float(), own, ctx)


class _RotaryKeys:
    """DeepSeek V3.2's indexer rotates the start of its queries and keys, and caches every key."""

    def __init__(self, b: Builder, mla: MLASpec, spec: IndexerSpec, shard: Shard) -> None:
        assert mla.rope is not None
        self._cos_sin_cache = b.rope(mla.rope)
        self._cache = b.cache(PagedSpec((spec.head_dim,), b.dtype_name, shard=shard))
        self._shape = RopeAndCacheLatentShape(
            heads=spec.heads,
            nope_dim=spec.head_dim - mla.rope_dim,
            latent_dim=spec.head_dim - mla.rope_dim,
            rope_dim=mla.rope_dim,
            interleaved=spec.rope_interleaved,
            indexer=True,
        )
        b.uses(self._shape)

    def __call__(
        self, x: Tensor, queries: Tensor, keys: Tensor, ctx: ForwardContext
    ) -> tuple[Tensor, LayerCache]:
        own = ctx.caches[self._cache]
        queries = ctx.kernels[self._shape].rope_and_cache_latent(
            self._parts(queries), self._parts(keys), ctx.batches[own.group], self._cos_sin_cache,
            own.tensors[0], None, 0.0, self._shape.interleaved,
        )  # fmt: skip
        return queries, own

    def _parts(self, x: Tensor) -> Parts:
        rope_dim = self._shape.rope_dim
        return Parts(nope=x[..., rope_dim:], rope=x[..., :rope_dim])


class _PooledKeys:
    """GLM-5.3-Flash's indexer caches a gated average of each few keys, and has no RoPE."""

    def __init__(
        self, b: Builder, hidden: int, head_dim: int, tokens_per_entry: int, shard: Shard
    ) -> None:
        gate = b.table("index_kpool_compress_gate", head_dim, hidden)
        self._gate = b.dense(gate, head_dim, hidden)
        bias = b.param("index_kpool_compress_ape", tokens_per_entry, head_dim, dtype=torch.float32)
        pooling = Pooling(size=head_dim, tokens_per_entry=tokens_per_entry, gated=True)
        self._compressor = Compressor(
            b, pooling, CompressorWeights(bias), indexer=True, shard=shard
        )

    def __call__(
        self, x: Tensor, queries: Tensor, keys: Tensor, ctx: ForwardContext
    ) -> tuple[Tensor, LayerCache]:
        return queries, self._compressor(torch.cat([keys, self._gate(x)], 1), ctx)
