"""BERT, RoBERTa and DistilBERT: one encoder under several sets of names."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.batch import Batch
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear, replicated
from aioinfer.layers.matrices import Matrix
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS, PlainActivation, PlainMLP
from aioinfer.layers.norm import LayerNorm
from aioinfer.models.encoder import Embed, Encoder, EncoderSpec, PostNormLayer
from aioinfer.models.hf_config import Layers, Positive, activation, dtype, even_head_dim, parse
from aioinfer.models.network import ModelSpec
from aioinfer.specs.messages import SECOND_SEGMENT
from aioinfer.specs.parallel import Heads


class BertSpec(EncoderSpec, frozen=True, kw_only=True):
    activation: PlainActivation
    first_position: int = 0
    """The row of the position table that a text's first token uses."""


class Names(NamedTuple):
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"
    pooler: str = "pooler.dense"


class Embeddings:
    """The sum of token, segment (if any) and position (unless RoPE) embeddings, normalised."""

    def __init__(self, b: Builder, spec: BertSpec, norm: Builder, positions: bool = True) -> None:
        hidden = spec.hidden_size
        first = spec.first_position
        self._embed_tokens = VocabParallelEmbedding(b / "word_embeddings", spec.vocab_size, hidden)
        self._segments = self._positions = None
        if spec.segments:
            self._segments = b.param("token_type_embeddings.weight", spec.segments, hidden)
        if positions:
            table = b.param("position_embeddings.weight", first + spec.max_length, hidden)
            self._positions = table[first:]
        self._norm = LayerNorm(norm, hidden, spec.norm_eps)

    def __call__(self, batch: Batch, ctx: ForwardContext) -> Tensor:
        x = self._embed_tokens(batch.tokens % SECOND_SEGMENT)
        if self._segments is not None:
            x += F.embedding(batch.tokens // SECOND_SEGMENT, self._segments)
        if self._positions is not None:
            x += F.embedding(batch.positions, self._positions)
        return self._norm(x, None, ctx)[0]


class _Settings(Struct):
    layer_norm_eps: Positive
    max_position_embeddings: Count
    pad_token_id: int | None
    type_vocab_size: Count | None = None
    is_decoder: bool = False
    add_cross_attention: bool = False
    position_embedding_type: str | None = None


@dataclass(frozen=True, kw_only=True)
class Bert(Encoder[BertSpec]):
    ignored: tuple[str, ...] = ("cls.*", "pooler.*")

    Spec: ClassVar[type[ModelSpec]] = BertSpec
    NAMES: ClassVar[Names] = Names()

    def embeddings(self, spec: BertSpec, b: Builder) -> Embed:
        return Embeddings(b / "embeddings", spec, b / "embeddings.LayerNorm")

    def layer(self, spec: BertSpec, b: Builder, index: int) -> Module:
        names = self.NAMES
        hidden = spec.hidden_size
        heads = b.split_heads(spec.heads, spec.heads)
        attention = self.attention(spec, b, heads)
        values = heads.queries.times(spec.head_dim)
        b = b / names.layers / index
        return PostNormLayer(
            SelfAttention(
                QKVParallelLinear(b, hidden, heads, spec.head_dim, bias=True, names=names.qkv),
                attention,
                RowParallelLinear(b, names.output, values, hidden, bias=True),
            ),
            LayerNorm(b / names.attention_norm, hidden, spec.norm_eps),
            self.mlp(spec, b),
            LayerNorm(b / names.mlp_norm, hidden, spec.norm_eps),
        )

    def attention(self, spec: BertSpec, b: Builder, heads: Heads) -> Module:
        scale = spec.head_dim**-0.5
        return Attention(b, heads, spec.head_dim, AttentionSpec(scale=scale, causal=False))

    def mlp(self, spec: BertSpec, b: Builder) -> Module:
        return PlainMLP(b, spec.hidden_size, spec.mlp_size, spec.activation, self.NAMES.mlp)

    def classifier(self, spec: BertSpec, b: Builder, activate: Matrix = torch.tanh_) -> Matrix:
        inner = replicated(b / self.NAMES.pooler, spec.hidden_size, spec.hidden_size, bias=True)
        outer = replicated(b / "classifier", spec.hidden_size, spec.labels, bias=True)
        return lambda x: outer(activate(inner(x)))

    def tensor_name(self, key: str) -> str:
        """Early BERTs call a norm's tensors gamma and beta, and RoBERTa nests its classifier."""
        name = super().tensor_name(key).replace("classifier.out_proj.", "classifier.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def describe(self, config: Any) -> BertSpec:
        stated = msgspec.convert(config, _Settings, from_attributes=True)
        _refuse_variants(stated)
        head_dim = even_head_dim(config)
        first = self.first_position(stated.pad_token_id)
        if (length := stated.max_position_embeddings - first) < 2:
            raise UnsupportedError(f"max_position_embeddings leaves {length} positions for a text")
        return BertSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=length,
            dtype=dtype(config),
            segments=stated.type_vocab_size or 0,
            depth=config.num_hidden_layers,
            mlp_size=config.intermediate_size,
            heads=config.num_attention_heads,
            head_dim=head_dim,
            norm_eps=stated.layer_norm_eps,
            activation=activation(config, "hidden_act", *PLAIN_ACTIVATIONS),
            first_position=first,
        )

    def first_position(self, padding: int | None) -> int:
        return 0


class Roberta(Bert):
    NAMES = Names(pooler="classifier.dense")

    def first_position(self, padding: int | None) -> int:
        if padding is None or padding < 0:
            raise UnsupportedError(
                f"pad_token_id is {padding}, and this family counts its positions from it"
            )
        return padding + 1


class _DistilledSizes(Struct):
    vocab_size: Count
    dim: Count
    hidden_dim: Count
    n_layers: Layers
    n_heads: Count


@dataclass(frozen=True, kw_only=True)
class DistilBert(Bert):
    ignored: tuple[str, ...] = ("vocab_*", "pre_classifier.*")

    NAMES = Names(
        layers="layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp=("ffn.lin1", "ffn.lin2"),
        mlp_norm="output_layer_norm",
        pooler="pre_classifier",
    )

    def classifier(self, spec: BertSpec, b: Builder, activate: Matrix = torch.relu_) -> Matrix:
        return super().classifier(spec, b, activate)

    def parse(self, settings: dict[str, Any]) -> Any:
        config = parse(settings, self.model_type, _DistilledSizes)
        config.intermediate_size = config.hidden_dim
        config.hidden_act = config.activation
        config.layer_norm_eps = 1e-12
        config.type_vocab_size = None
        return config


def _refuse_variants(stated: _Settings) -> None:
    if stated.position_embedding_type not in (None, "absolute"):
        raise UnsupportedError(
            f"position_embedding_type is {stated.position_embedding_type!r}, and only 'absolute' "
            "is supported"
        )
    if stated.is_decoder or stated.add_cross_attention:
        raise UnsupportedError(
            "it sets is_decoder or add_cross_attention, and this family is served as an encoder"
        )
