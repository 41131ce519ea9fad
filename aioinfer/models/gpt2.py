"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored transposed."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS, PlainActivation, PlainMLP
from aioinfer.layers.norm import LayerNorm
from aioinfer.models.decoder import DecoderLayer, DecoderModel
from aioinfer.models.family import Family
from aioinfer.models.hf_config import (
    Labels,
    Layers,
    Positive,
    activation,
    dtype,
    even_head_dim,
    parse,
)
from aioinfer.models.network import ModelSpec, Network


class Gpt2Spec(ModelSpec, frozen=True, kw_only=True):
    mlp_size: int
    heads: int
    head_dim: int
    layers: tuple[AttentionSpec, ...]
    norm_eps: float
    activation: PlainActivation


def _norm(spec: Gpt2Spec, b: Builder) -> LayerNorm:
    return LayerNorm(b, spec.hidden_size, spec.norm_eps)


def _layer(spec: Gpt2Spec, b: Builder, index: int) -> DecoderLayer:
    hidden = spec.hidden_size
    head_dim = spec.head_dim
    attn = b / "attn"
    heads = b.split_heads(spec.heads, spec.heads)
    values = heads.queries.times(head_dim)
    attention = SelfAttention(
        QKVParallelLinear(attn, hidden, heads, head_dim, True, ["c_attn"] * 3, transposed=True),
        Attention(attn, heads, head_dim, spec.layers[index]),
        RowParallelLinear(attn, "c_proj", values, hidden, bias=True, transposed=True),
    )
    names = "c_fc", "c_proj"
    mlp = PlainMLP(b / "mlp", hidden, spec.mlp_size, spec.activation, names, transposed=True)
    return DecoderLayer(_norm(spec, b / "ln_1"), attention, _norm(spec, b / "ln_2"), mlp)


class Gpt2Model(DecoderModel):
    EMBEDDING = "wte"
    LAYERS = "h"
    NORM = "ln_f"

    def __init__(self, b: Builder, spec: Gpt2Spec) -> None:
        super().__init__(b, spec, len(spec.layers), partial(_layer, spec), partial(_norm, spec))
        if b.parallel.is_first_stage:
            self._positions = b.param("wpe.weight", spec.max_length, spec.hidden_size)

    def from_tokens(self, ctx: ForwardContext) -> Tensor:
        return super().from_tokens(ctx).add_(F.embedding(ctx.batches[0].positions, self._positions))


class _Sizes(Struct):
    vocab_size: Count
    n_embd: Count
    n_layer: Layers
    n_head: Count
    n_inner: Count | None = None
    n_positions: Count = 1024
    layer_norm_epsilon: Positive = 1e-5
    num_labels: Labels | None = None


@dataclass(frozen=True, kw_only=True)
class Gpt2(Family[Gpt2Spec]):
    ignored: tuple[str, ...] = ("h.*.attn.bias", "h.*.attn.masked_bias")  # stored causal masks

    Spec: ClassVar[type[ModelSpec]] = Gpt2Spec
    EMBEDDING: ClassVar[str] = "wte.weight"
    QUANTIZABLE: ClassVar[bool] = False

    def build(self, b: Builder, spec: Gpt2Spec) -> Network:
        return Gpt2Model(b, spec)

    def parse(self, settings: dict[str, Any]) -> Any:
        return parse(settings, self.model_type, _Sizes)

    def describe(self, config: Any) -> Gpt2Spec:
        if config.add_cross_attention:
            raise UnsupportedError("it sets add_cross_attention, and there is no encoder here")
        head_dim = even_head_dim(config)
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        by_depth = config.scale_attn_by_inverse_layer_idx
        return Gpt2Spec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            max_length=config.n_positions,
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            mlp_size=config.n_inner or 4 * config.n_embd,
            heads=config.n_head,
            head_dim=head_dim,
            layers=tuple(
                AttentionSpec(scale=scale / (layer + 1 if by_depth else 1), rope=None)
                for layer in range(config.n_layer)
            ),
            norm_eps=config.layer_norm_epsilon,
            activation=activation(config, "activation_function", *PLAIN_ACTIVATIONS),
        )
