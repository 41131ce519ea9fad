"""Gemma 4's assistants: a few narrow layers that have queries, and read the target's KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.shapes.attention import AttentionShape, RopeAndCacheShape
from aioinfer.layers.attention import QKNorm
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.context_parallel import ShardedAttention
from aioinfer.layers.embedding import ParallelLMHead
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import MLP
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.parameters import derive
from aioinfer.models import hf_config
from aioinfer.models.decoder import DecoderLayer
from aioinfer.models.draft_head import SharedKVModel, Target
from aioinfer.models.gemma import Normed
from aioinfer.models.gemma4 import Gemma4, Gemma4Spec
from aioinfer.models.network import Head, ModelSpec, Network
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.mlp import Activation


class AssistantSettings(Struct, frozen=True, kw_only=True):
    backbone_hidden_size: Count = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Count = 2048
    centroid_intermediate_top_k: Count = 32


class AssistantSpec(Gemma4Spec, frozen=True, kw_only=True):
    assistant: AssistantSettings


class SharedKVAttention:
    """Attends to the keys and values of the target's last layer of the same type."""

    def __init__(self, b: Builder, spec: AssistantSpec, layer_type: str) -> None:
        self._layer_type = layer_type
        self._kind = kind = spec.kinds[layer_type]
        self._heads = heads = b.split_heads(spec.heads, kind.kv_heads)
        queries = heads.queries.times(kind.head_dim)
        self._q_proj = ColumnParallelLinear(
            b, spec.hidden_size, ("q_proj", queries), bias=spec.bias
        )
        self._o_proj = RowParallelLinear(b, "o_proj", queries, spec.hidden_size, spec.bias)
        self._norm_weights = b.hold(QKNorm.read(b, kind.head_dim, 0, k_norm=b / "q_norm").weights)
        self._eps = spec.norm_eps
        self._cos_sin_cache = b.rope(kind.rope)
        self._rope_shape = RopeAndCacheShape(
            heads=len(heads.queries.own),
            kv_heads=1,
            head_dim=kind.head_dim,
            rotary_dim=kind.head_dim,
            qk_norm=True,
        )
        b.uses(self._rope_shape)

    def borrow(self, target: Gemma4Spec, b: Builder) -> None:
        """`b` is the target's builder, which knows the scales of its caches."""
        kind = self._kind
        theirs = target.kinds.get(self._layer_type)
        if theirs is None or (theirs.kv_heads, theirs.head_dim) != (kind.kv_heads, kind.head_dim):
            raise UnsupportedError(
                f"the assistant's {self._layer_type} heads differ from the model's, so it was "
                "trained for another model"
            )
        caches = [
            index
            for index, cache in enumerate(b.manifest.caches)
            if isinstance(cache, PagedSpec) and cache.window == theirs.attention.window
        ]
        if not caches:
            raise UnsupportedError(
                f"the last pipeline stage has no {self._layer_type} layer for the assistant to "
                "read. Lower -pp"
            )
        self._cache = caches[-1]
        shard = b.parallel.cache_shard(self._heads.queries.size, kind.kv_heads)
        if shard != b.parallel.cache_shard(target.heads, kind.kv_heads):
            raise UnsupportedError(
                f"with -dcp, -tp must divide both the model's {target.heads} attention heads and "
                f"the assistant's {self._heads.queries.size}, which read the same cache"
            )
        self._sharded = ShardedAttention(b, shard, len(self._heads.queries.own), kind.head_dim)
        self._shape = AttentionShape(
            heads=self._sharded.heads,
            kv_heads=len(self._heads.kv.own),
            head_dim=kind.head_dim,
            spec=theirs.attention,
            shards=shard.size,
        )
        b.uses(self._shape)
        tensor = partial(torch.tensor, dtype=b.dtype, device=b.device)
        scales = b.kv_scales(self._cache, kind.kv_heads)
        self._kv_scales = b.derived(lambda *each: tensor(each), *scales) if scales else None

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        shared = ctx.caches[self._cache]
        [cache] = shared.tensors
        queries = self._rotated(self._q_proj(x, ctx), cache.dtype, ctx)
        if self._kv_scales is not None:
            queries = queries * self._kv_scales[:1]
        attend = ctx.attend(self._shape, shared.group)
        output = self._sharded(ctx, attend, queries, cache, self._shape.spec).flatten(1)
        if self._kv_scales is not None:
            output.mul_(self._kv_scales[1:])
        return self._o_proj(output, ctx)

    def _rotated(self, queries: Tensor, cache_dtype: torch.dtype, ctx: ForwardContext) -> Tensor:
        """Apply the norm and RoPE. The kernel gets zeros for K and V, and a scratch cache."""
        head_dim = self._kind.head_dim
        qkv = F.pad(queries, (0, 2 * head_dim)).view(len(queries), -1, head_dim)
        scratch = queries.new_empty((len(queries), 2, 1, head_dim), dtype=cache_dtype)
        return ctx.kernels[self._rope_shape].rope_and_cache(
            qkv, ctx.batches[0], self._cos_sin_cache, scratch, self._norm_weights, self._eps
        )


class ClusteredHead:
    """Computes the logits of only those tokens whose clusters' centroids score highest."""

    def __init__(self, b: Builder, spec: AssistantSpec, weight_name: str) -> None:
        settings = spec.assistant
        self._top_k = settings.centroid_intermediate_top_k
        self._weight = b.hold(b.table(weight_name, spec.vocab_size, spec.hidden_size))
        b = b / "masked_embedding"
        outputs = "centroids", settings.num_centroids
        self._centroids = ColumnParallelLinear(b, spec.hidden_size, outputs)
        ordering = b.integers("token_ordering", spec.vocab_size)
        ordering = derive(_checked_ordering, ordering, may_refuse=True)
        self._clusters = b.hold(ordering).view(settings.num_centroids, -1)

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        _, clusters = self._centroids(hidden, ctx).topk(self._top_k)
        tokens = self._clusters[clusters].flatten(1)
        rows = F.embedding(tokens, self._weight).to(hidden.dtype)
        logits = torch.bmm(rows, hidden[:, :, None])[:, :, 0].float()
        whole = logits.new_full((len(hidden), len(self._weight)), -torch.inf)
        return whole.scatter_(1, tokens, logits)


def _checked_ordering(tokens: Tensor) -> Tensor:
    if int(tokens.min()) < 0 or int(tokens.max()) >= len(tokens):
        raise ConfigError(
            f"The assistant's token_ordering names tokens outside a vocabulary of {len(tokens)}."
        )
    return tokens


class AssistantModel(SharedKVModel):
    def __init__(self, b: Builder, spec: AssistantSpec) -> None:
        super().__init__(b, spec)
        hidden = spec.hidden_size
        self._backbone_size = backbone = spec.assistant.backbone_hidden_size
        # The scale is rounded to the activations' type, as the target's is.
        self._embedding_scale = torch.tensor(backbone**0.5, dtype=b.dtype).item()
        self._pre_projection = ColumnParallelLinear(b, 2 * backbone, ("pre_projection", hidden))
        self._post_projection = ColumnParallelLinear(b, hidden, ("post_projection", backbone))

        def norm(b: Builder) -> RMSNorm:
            return RMSNorm(b, hidden, spec.norm_eps)

        self._attentions: list[SharedKVAttention] = []
        self._layers: list[tuple[DecoderLayer, Tensor]] = []
        for index, layer_type in enumerate(spec.layers):
            own = b / "layers" / index
            self._attentions.append(SharedKVAttention(own / "self_attn", spec, layer_type))
            mlp = MLP(own / "mlp", hidden, spec.mlp_size, Activation("gelu_tanh"))
            layer = DecoderLayer(
                norm(own / "input_layernorm"),
                Normed(self._attentions[index], norm(own / "post_attention_layernorm")),
                norm(own / "pre_feedforward_layernorm"),
                Normed(mlp, norm(own / "post_feedforward_layernorm")),
            )
            self._layers.append((layer, own.param("layer_scalar", 1)))
        self._norm = norm(b / "norm")

        is_tied = spec.tied_head and not b.has("lm_head.weight")
        weight_name = "embed_tokens.weight" if is_tied else "lm_head.weight"
        if is_tied:
            self.tied_names = {"lm_head.weight": weight_name}
        if spec.assistant.use_ordered_embeddings:
            clustered = ClusteredHead(b, spec, weight_name)
            self.head = lambda x: clustered(x, self.context_without_batch())
        else:
            vocabulary = b.parallel.split_vocabulary(spec.vocab_size)
            weight = (
                b.table(weight_name, vocabulary, hidden) if is_tied else b.head(vocabulary, hidden)
            )
            head = ParallelLMHead(b, weight, spec.vocab_size, hidden, None)
            self.head = lambda x: head(x, self.kernels)

    def borrow(self, target: Target, b: Builder) -> None:
        if not isinstance(target.spec, Gemma4Spec):
            raise UnsupportedError("a Gemma 4 assistant drafts only for Gemma 4")
        if self._backbone_size != target.spec.hidden_size:
            raise UnsupportedError(
                f"the assistant was trained for hidden states of {self._backbone_size} values, and "
                f"the model's have {target.spec.hidden_size}"
            )
        super().borrow(target, b)
        for attention in self._attentions:
            attention.borrow(target.spec, b)

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        assert self._embed_tokens is not None
        ctx = self.context(batches, caches)
        embeddings = self._embed_tokens(batches[0].tokens).mul_(self._embedding_scale)
        x = self._pre_projection(torch.cat([embeddings, stream], 1), ctx)
        for layer, scalar in self._layers:
            x, residual = layer(x, None, ctx)
            x = x.add_(residual).mul_(scalar)
        hidden, _ = self._norm(x, None, ctx)
        stream.copy_(self._post_projection(hidden, ctx))
        return hidden


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(Gemma4):
    Spec: ClassVar[type[ModelSpec]] = AssistantSpec

    @property
    def heads(self) -> dict[str, Head]:
        return {}  # a drafter cannot be served alone

    def build(self, b: Builder, spec: Gemma4Spec) -> Network:
        assert isinstance(spec, AssistantSpec)
        return AssistantModel(b, spec)

    def parse(self, settings: dict[str, Any]) -> Any:
        # `Gemma4.describe` would look for earlier layers to share keys with, and there are none.
        unshared = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        config = hf_config.parse(hf_config.text_settings(settings) | unshared, "gemma4_text")
        config.assistant = msgspec.convert(settings, AssistantSettings)
        return config

    def describe(self, config: Any) -> AssistantSpec:
        spec = replace(super().describe(config), logit_cap=None)
        settings: AssistantSettings = config.assistant
        centroids = settings.num_centroids
        is_even = not spec.vocab_size % centroids
        if settings.use_ordered_embeddings and not (
            is_even and settings.centroid_intermediate_top_k <= centroids
        ):
            raise UnsupportedError(
                f"num_centroids ({centroids}) must divide the vocabulary, and be at least "
                "centroid_intermediate_top_k"
            )
        return AssistantSpec(**asdict(spec), assistant=settings)
