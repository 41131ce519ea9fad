"""nomic-embed: BERT with RoPE and a gated MLP, and no biases in its projections."""

from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec.structs import asdict

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import MLP
from aioinfer.layers.norm import LayerNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.bert import Bert, BertSpec, Embeddings
from aioinfer.models.encoder import Embed, PostNormLayer
from aioinfer.models.hf_config import activation, read_rope, require
from aioinfer.models.network import ModelSpec
from aioinfer.specs.mlp import Activation

_OLDER_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",  # nomic rescales RoPE beyond this
}
_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "moe_every_n_layers": 0,
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "use_rms_norm"), False),
}
"""Switches of the checkpoints' own code, which transformers does not read."""


class NomicSpec(BertSpec, frozen=True, kw_only=True):
    rope: RopeSpec


@dataclass(frozen=True, kw_only=True)
class NomicBert(Bert):
    Spec: ClassVar[type[ModelSpec]] = NomicSpec

    def embeddings(self, spec: BertSpec, b: Builder) -> Embed:
        return Embeddings(b / "embeddings", spec, b / "emb_ln", positions=False)

    def layer(self, spec: BertSpec, b: Builder, index: int) -> Module:
        assert isinstance(spec, NomicSpec)
        b = b / "encoder.layers" / index
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.heads)
        attention = AttentionSpec(scale=head_dim**-0.5, causal=False)
        return PostNormLayer(
            SelfAttention(
                QKVParallelLinear(b, hidden, heads, head_dim, names=["attn.Wqkv"] * 3),
                Attention(b, heads, head_dim, attention, spec.rope),
                RowParallelLinear(b, "attn.out_proj", heads.queries.times(head_dim), hidden),
            ),
            LayerNorm(b / "norm1", hidden, spec.norm_eps),
            MLP(
                b / "mlp", hidden, spec.mlp_size, Activation("silu"), names=("fc12", "fc11", "fc2")
            ),
            LayerNorm(b / "norm2", hidden, spec.norm_eps),
        )

    def parse(self, settings: dict[str, Any]) -> Any:
        require(settings, _FIXED)
        renamed = {new: settings[old] for old, new in _OLDER_NAMES.items() if settings.get(old)}
        return super().parse(renamed | settings)

    def describe(self, config: Any) -> NomicSpec:
        activation(config, "hidden_act", "silu")
        spec = super().describe(config)
        rope = read_rope(config, config.rope_parameters, spec.head_dim, partial=False)
        return NomicSpec(**asdict(spec), rope=rope)
