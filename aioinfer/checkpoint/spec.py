"""A model in plain numbers: all that a rank needs to build it, without transformers."""

from msgspec import Struct

from aioinfer.config import DType

Shape = tuple[int, ...]


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than this many positions away."""
    soft_cap: float | None = None


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[AttentionSpec, ...]
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    """[head_dim / 2], in radians per position, with any scaling applied."""
    rope_amplitude: float = 1.0
    max_length: int
    dtype: DType
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor that the model reads, named as in transformers less the `model.` prefix."""
        hidden = self.hidden_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            "self_attn.q_proj": (queries, hidden, self.qkv_bias),
            "self_attn.k_proj": (keys, hidden, self.qkv_bias),
            "self_attn.v_proj": (keys, hidden, self.qkv_bias),
            "self_attn.o_proj": (hidden, queries, self.output_bias),
            "mlp.gate_proj": (self.mlp_size, hidden, self.mlp_bias),
            "mlp.up_proj": (self.mlp_size, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, self.mlp_size, self.mlp_bias),
        }
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}

        shapes: dict[str, Shape] = {"embed_tokens.weight": (self.vocab_size, hidden)}
        for layer in range(len(self.layers)):
            for name, (outputs, inputs, bias) in projections.items():
                shapes[f"layers.{layer}.{name}.weight"] = (outputs, inputs)
                if bias:
                    shapes[f"layers.{layer}.{name}.bias"] = (outputs,)
            for name, size in norms.items():
                shapes[f"layers.{layer}.{name}.weight"] = (size,)
        shapes["norm.weight"] = (hidden,)
        if not self.tied_head:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        return shapes


class StoredTensor(Struct, frozen=True, array_like=True):
    file: str
    key: str


TensorIndex = dict[str, StoredTensor]
"""Where each of `ModelSpec.tensor_shapes()` is stored."""
