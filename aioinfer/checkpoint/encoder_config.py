"""The part of `model_config` that is about BERT and RoBERTa."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.families import EncoderFamily, UnsupportedError
from aioinfer.checkpoint.spec import AttentionSpec, EncoderSpec, ModelSpec
from aioinfer.config import Count, DType

_ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh", "relu"]] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class _Settings(Struct):
    hidden_act: str
    layer_norm_eps: Annotated[float, Meta(gt=0)]
    max_position_embeddings: Count
    type_vocab_size: Count
    pad_token_id: int | None
    is_decoder: bool = False
    add_cross_attention: bool = False
    position_embedding_type: str | None = None


def encoder_spec(model: Any, family: EncoderFamily, dtype: DType) -> ModelSpec:
    """`model` is transformers' config."""
    stated = msgspec.convert(model, _Settings, from_attributes=True)
    _refuse_variants(stated)
    heads = model.num_attention_heads
    head_dim, rest = divmod(model.hidden_size, heads)
    if rest:
        raise UnsupportedError(
            f"hidden_size ({model.hidden_size}) is not a multiple of num_attention_heads ({heads})"
        )
    first = _first_position(stated) if family.counts_from_padding else 0
    if (max_length := stated.max_position_embeddings - first) < 2:
        raise UnsupportedError(f"max_position_embeddings leaves {max_length} positions for a text")
    return ModelSpec(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        mlp_size=model.intermediate_size,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(AttentionSpec(scale=head_dim**-0.5, causal=False),) * model.num_hidden_layers,
        norm_eps=stated.layer_norm_eps,
        activation=_ACTIVATIONS[stated.hidden_act],
        max_length=max_length,
        dtype=dtype,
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
    if stated.hidden_act not in _ACTIVATIONS:
        raise UnsupportedError(
            f"hidden_act is {stated.hidden_act!r}, which is not one of {', '.join(_ACTIVATIONS)}"
        )


def _first_position(stated: _Settings) -> int:
    if stated.pad_token_id is None or stated.pad_token_id < 0:
        raise UnsupportedError(
            f"pad_token_id is {stated.pad_token_id}, and this family counts its positions from it"
        )
    return stated.pad_token_id + 1
