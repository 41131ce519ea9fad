"""ModernBERT: norms before each block, RoPE, a gated MLP, and a window in two layers of three."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch.nn.functional as F
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    replicated,
)
from aioinfer.layers.matrices import Matrix
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS, PlainActivation
from aioinfer.layers.norm import LayerNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.encoder import Embed, Encoder, EncoderSpec
from aioinfer.models.hf_config import Positive, activation, dtype, even_head_dim, read_rope
from aioinfer.models.network import ModelSpec
from aioinfer.specs.messages import Pooling


class Settings(Struct, frozen=True):
    """ModernBERT's settings, under their names in config.json."""

    norm_eps: Positive
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    classifier_bias: bool
    classifier_pooling: Literal["cls", "mean"]
    local_attention: Annotated[int, Meta(ge=2)]
    """The window's whole width, of which half is on each side."""
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]


class ModernBertSpec(EncoderSpec, frozen=True, kw_only=True):
    settings: Settings
    ropes: dict[str, RopeSpec]
    activation: PlainActivation
    classifier_activation: PlainActivation


def _norm(spec: ModernBertSpec, b: Builder) -> Module:
    norm = LayerNorm(b, spec.hidden_size, spec.norm_eps, spec.settings.norm_bias)
    return lambda x, ctx: norm(x, None, ctx)[0]


class Layer:
    """One layer. The first layer has no attention norm, and the last applies the final norm."""

    def __init__(self, spec: ModernBertSpec, root: Builder, index: int) -> None:
        b = root / "layers" / index
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.heads)
        units = b.split(spec.mlp_size)
        stated = spec.settings
        kind = stated.layer_types[index]
        bias = stated.attention_bias
        window = stated.local_attention // 2 + 1 if kind == "sliding_attention" else None
        attention = AttentionSpec(scale=head_dim**-0.5, causal=False, window=window)
        self._attention_norm = _norm(spec, b / "attn_norm") if index else None
        self._attention = SelfAttention(
            QKVParallelLinear(b, hidden, heads, head_dim, bias, names=["attn.Wqkv"] * 3),
            Attention(b, heads, head_dim, attention, spec.ropes[kind]),
            RowParallelLinear(b, "attn.Wo", heads.queries.times(head_dim), hidden, bias),
        )
        self._mlp_norm = _norm(spec, b / "mlp_norm")
        self._up = ColumnParallelLinear(b, hidden, *[("mlp.Wi", units)] * 2, bias=stated.mlp_bias)
        self._activate = PLAIN_ACTIVATIONS[spec.activation]
        self._down = RowParallelLinear(b, "mlp.Wo", units, hidden, stated.mlp_bias)
        self._final_norm = _norm(spec, root / "final_norm") if index == spec.depth - 1 else None

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        normed = self._attention_norm(x, ctx) if self._attention_norm else x
        x = self._attention(normed, ctx).add_(x)
        gate, up = self._up(self._mlp_norm(x, ctx), ctx).chunk(2, 1)
        x = self._down(self._activate(gate.contiguous()).mul_(up), ctx).add_(x)
        return self._final_norm(x, ctx) if self._final_norm else x


@dataclass(frozen=True, kw_only=True)
class ModernBert(Encoder[ModernBertSpec]):
    ignored: tuple[str, ...] = ("head.*", "decoder.*")

    Spec: ClassVar[type[ModelSpec]] = ModernBertSpec

    def embeddings(self, spec: ModernBertSpec, b: Builder) -> Embed:
        b = b / "embeddings"
        embed_tokens = VocabParallelEmbedding(
            b / "tok_embeddings", spec.vocab_size, spec.hidden_size
        )
        norm = _norm(spec, b / "norm")
        return lambda batch, ctx: norm(embed_tokens(batch.tokens), ctx)

    def layer(self, spec: ModernBertSpec, b: Builder, index: int) -> Module:
        return Layer(spec, b, index)

    def classifier(self, spec: ModernBertSpec, b: Builder) -> Matrix:
        hidden = spec.hidden_size
        activate = PLAIN_ACTIVATIONS[spec.classifier_activation]
        inner = replicated(b / "head.dense", hidden, hidden, spec.settings.classifier_bias)
        weight = b.param("head.norm.weight", hidden)
        bias = b.param("head.norm.bias", hidden) if spec.settings.norm_bias else None
        outer = replicated(b / "classifier", hidden, spec.labels, bias=True)
        return lambda x: outer(
            F.layer_norm(activate(inner(x)), [hidden], weight, bias, spec.norm_eps)
        )

    def pooling(self, spec: ModernBertSpec) -> Pooling:
        return spec.settings.classifier_pooling if spec.head == "labels" else "cls"

    def describe(self, config: Any) -> ModernBertSpec:
        stated = msgspec.convert(config, Settings, from_attributes=True)
        if len(stated.layer_types) != config.num_hidden_layers:
            raise UnsupportedError("layer_types must have one entry for each layer")
        head_dim = even_head_dim(config)
        ropes = config.rope_parameters
        return ModernBertSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=config.max_position_embeddings,
            dtype=dtype(config),
            depth=config.num_hidden_layers,
            mlp_size=config.intermediate_size,
            heads=config.num_attention_heads,
            head_dim=head_dim,
            norm_eps=stated.norm_eps,
            settings=stated,
            ropes={
                kind: read_rope(config, ropes[kind], head_dim, partial=False)
                for kind in sorted({*stated.layer_types})
            },
            activation=activation(config, "hidden_activation", *PLAIN_ACTIVATIONS),
            classifier_activation=activation(config, "classifier_activation", *PLAIN_ACTIVATIONS),
        )
