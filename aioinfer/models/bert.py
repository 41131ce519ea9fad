"""BERT and RoBERTa, which are encoders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import EncoderAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear, replicated
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS, PlainActivation, PlainMLP
from aioinfer.layers.norm import LayerNorm
from aioinfer.messages import SECOND_SEGMENT
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Positive, activation, dtype, even_head_dim
from aioinfer.models.network import Head, ModelSpec, Network


class BertSpec(ModelSpec, frozen=True, kw_only=True):
    depth: int
    mlp_size: int
    heads: int
    head_dim: int
    norm_eps: float
    activation: PlainActivation
    first_position: int = 0
    """The line of the position table that a text starts at."""


class Embeddings:
    def __init__(self, b: Builder, spec: BertSpec) -> None:
        hidden, first = spec.hidden_size, spec.first_position
        self._words = VocabParallelEmbedding(b / "word_embeddings", spec.vocab_size, hidden)
        positions = b.param("position_embeddings.weight", first + spec.max_length, hidden)
        self._positions = positions[first:]
        self._segments = b.param("token_type_embeddings.weight", spec.segments, hidden)
        self._norm = LayerNorm(b / "LayerNorm", hidden, spec.norm_eps)

    def __call__(self, batch: Batch, ctx: ForwardContext) -> Tensor:
        x = self._words(batch.tokens % SECOND_SEGMENT)
        x += F.embedding(batch.tokens // SECOND_SEGMENT, self._segments)
        return self._norm(F.embedding(batch.positions, self._positions), x, ctx)[0]


class Layer:
    def __init__(self, b: Builder, spec: BertSpec) -> None:
        hidden, heads = spec.hidden_size, b.split_heads(spec.heads, spec.heads)
        own, values = b / "attention.self", heads.queries.times(spec.head_dim)
        attention = AttentionSpec(scale=spec.head_dim**-0.5, causal=False)
        self._query = ColumnParallelLinear(own, hidden, ("query", values), bias=True)
        self._key_value = ColumnParallelLinear(
            own, hidden, ("key", values), ("value", values), bias=True
        )
        self._attention = EncoderAttention(b, heads, spec.head_dim, attention)
        self._output = RowParallelLinear(b, "attention.output.dense", values, hidden, bias=True)
        self._attention_norm = LayerNorm(b / "attention.output.LayerNorm", hidden, spec.norm_eps)
        names = "intermediate.dense", "output.dense"
        self._mlp = PlainMLP(b, hidden, spec.mlp_size, spec.activation, names)
        self._mlp_norm = LayerNorm(b / "output.LayerNorm", hidden, spec.norm_eps)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        attended = self._attention(self._query(x, ctx), self._key_value(x, ctx), ctx)
        x, _ = self._attention_norm(x, self._output(attended, ctx), ctx)
        return self._mlp_norm(x, self._mlp(x, ctx), ctx)[0]


class BertModel(Network):
    def __init__(self, b: Builder, spec: BertSpec, pooler: str) -> None:
        super().__init__(b, spec)
        parallel, hidden = b.parallel, spec.hidden_size
        self._max_length = b.max_length
        self._embeddings = Embeddings(b / "embeddings", spec) if parallel.is_first_stage else None
        self._layers = [
            Layer(b / "encoder.layer" / n, spec) for n in parallel.own_layers(spec.depth)
        ]
        if parallel.is_last_stage and spec.head == "labels":
            inner = replicated(b / pooler, hidden, hidden, bias=True)
            outer = replicated(b / "classifier", hidden, spec.labels, bias=True)
            self.classifier = lambda x: outer(inner(x).tanh_())

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        batch = EncoderAttention.batch_of(batches[0], self._max_length)
        ctx = self.context([batch], caches)
        x = stream if self._embeddings is None else self._embeddings(batch, ctx)
        for layer in self._layers:
            x = layer(x, ctx)
            on_layer()
        return x


class _Settings(Struct):
    layer_norm_eps: Positive
    max_position_embeddings: Count
    type_vocab_size: Count
    pad_token_id: int | None
    is_decoder: bool = False
    add_cross_attention: bool = False
    position_embedding_type: str | None = None


@dataclass(frozen=True, kw_only=True)
class Bert(Family[BertSpec]):
    counts_from_padding: bool = False
    """Whether positions start after the id of the padding token, and not at 0."""

    ignored: tuple[str, ...] = ("cls.*", "pooler.*")

    Spec: ClassVar[type[ModelSpec]] = BertSpec
    QUANTIZABLE: ClassVar[bool] = False

    @property
    def heads(self) -> dict[str, Head]:
        return {
            f"{self.name}Model": None,
            f"{self.name}ForMaskedLM": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def tensor_name(self, key: str) -> str:
        """The first BERTs have other words for a norm's tensors, and RoBERTa for its classifier."""
        name = super().tensor_name(key).replace("classifier.out_proj.", "classifier.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def build(self, b: Builder, spec: BertSpec) -> Network:
        return BertModel(
            b, spec, "classifier.dense" if self.counts_from_padding else "pooler.dense"
        )

    def describe(self, config: Any) -> BertSpec:
        stated = msgspec.convert(config, _Settings, from_attributes=True)
        _refuse_variants(stated)
        head_dim = even_head_dim(config)
        first = _first_position(stated) if self.counts_from_padding else 0
        if (length := stated.max_position_embeddings - first) < 2:
            raise UnsupportedError(f"max_position_embeddings leaves {length} positions for a text")
        return BertSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=length,
            dtype=dtype(config),
            encoder=True,
            segments=stated.type_vocab_size,
            depth=config.num_hidden_layers,
            mlp_size=config.intermediate_size,
            heads=config.num_attention_heads,
            head_dim=head_dim,
            norm_eps=stated.layer_norm_eps,
            activation=activation(config, "hidden_act", *PLAIN_ACTIVATIONS),
            first_position=first,
        )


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


def _first_position(stated: _Settings) -> int:
    if stated.pad_token_id is None or stated.pad_token_id < 0:
        raise UnsupportedError(
            f"pad_token_id is {stated.pad_token_id}, and this family counts its positions from it"
        )
    return stated.pad_token_id + 1
