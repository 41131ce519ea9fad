"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored transposed."""

from typing import Any

from msgspec import Struct

from aioinfer.checkpoint.families.family import (
    Family,
    Labels,
    Layers,
    Positive,
    UnsupportedError,
    activation,
    dtype,
    even_head_dim,
    parse,
)
from aioinfer.checkpoint.spec import AttentionSpec, ModelSpec, Naming
from aioinfer.config import Count

_WORDS = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "norm": "ln_f",
    "self_attn": "attn",
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "c_attn"),
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


class _Sizes(Struct):
    vocab_size: Count
    n_embd: Count
    n_layer: Layers
    n_head: Count
    n_inner: Count | None = None
    n_positions: Count = 1024
    layer_norm_epsilon: Positive = 1e-5
    num_labels: Labels | None = None


class Gpt2(Family):
    def parse(self, settings: dict[str, Any]) -> Any:
        return parse(settings, self.model_type, _Sizes)

    def describe(self, config: Any) -> ModelSpec:
        if config.add_cross_attention:
            raise UnsupportedError("it sets add_cross_attention, and there is no encoder here")
        head_dim = even_head_dim(config)
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        by_depth = config.scale_attn_by_inverse_layer_idx
        return ModelSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=head_dim,
            layers=tuple(
                AttentionSpec(scale=scale / (layer + 1 if by_depth else 1), rope=None)
                for layer in range(config.n_layer)
            ),
            norm_eps=config.layer_norm_epsilon,
            max_length=config.n_positions,
            learned_positions=config.n_positions,
            dtype=dtype(config),
            activation=activation(config, "activation_function", "gelu", "gelu_tanh", "relu"),
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            tied_head=config.tie_word_embeddings,
            naming=Naming(_WORDS, transposed=True),
        )
