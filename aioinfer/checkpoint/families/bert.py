"""BERT and RoBERTa, which are encoders."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.checkpoint.families.family import (
    Family,
    Head,
    Positive,
    UnsupportedError,
    activation,
    dtype,
    even_head_dim,
)
from aioinfer.checkpoint.spec import AttentionSpec, EncoderSpec, ModelSpec
from aioinfer.config import Count


class _Settings(Struct):
    layer_norm_eps: Positive
    max_position_embeddings: Count
    type_vocab_size: Count
    pad_token_id: int | None
    is_decoder: bool = False
    add_cross_attention: bool = False
    position_embedding_type: str | None = None


@dataclass(frozen=True, kw_only=True)
class Bert(Family):
    counts_from_padding: bool = False
    """Whether positions start after the id of the padding token, and not at 0."""

    @property
    def heads(self) -> dict[str, Head]:
        return {
            f"{self.name}Model": None,
            f"{self.name}ForMaskedLM": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def describe(self, config: Any) -> ModelSpec:
        stated = msgspec.convert(config, _Settings, from_attributes=True)
        _refuse_variants(stated)
        head_dim = even_head_dim(config)
        first = _first_position(stated) if self.counts_from_padding else 0
        if (length := stated.max_position_embeddings - first) < 2:
            raise UnsupportedError(f"max_position_embeddings leaves {length} positions for a text")
        return ModelSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=head_dim,
            layers=(AttentionSpec(scale=head_dim**-0.5, causal=False),) * config.num_hidden_layers,
            norm_eps=stated.layer_norm_eps,
            activation=activation(config, "hidden_act", "gelu", "gelu_tanh", "relu"),
            max_length=length,
            dtype=dtype(config),
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            encoder=EncoderSpec(
                positions=stated.max_position_embeddings,
                first_position=first,
                segments=stated.type_vocab_size,
            ),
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
