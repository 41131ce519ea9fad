"""A model in plain numbers: all that a rank needs to build it, without transformers."""

from typing import Literal, NamedTuple

from msgspec import Struct

from aioinfer.config import DType

Shape = tuple[int, ...]

_DECODER_MATRICES = (
    *(f"layers.{{}}.self_attn.{name}_proj" for name in "qkvo"),
    *(f"layers.{{}}.mlp.{name}_proj" for name in ("down", "up", "gate")),
)
_ENCODER_MATRICES = (
    *(f"encoder.layer.{{}}.attention.self.{name}" for name in ("query", "key", "value")),
    *(
        f"encoder.layer.{{}}.{name}.dense"
        for name in ("attention.output", "output", "intermediate")
    ),
)


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than this many positions away."""
    soft_cap: float | None = None


class EncoderSpec(Struct, frozen=True, kw_only=True):
    """What BERT has in place of RoPE and a gated MLP."""

    positions: int
    first_position: int = 0
    """The line of the position table that a text starts at."""
    segments: int
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"


class Projection(NamedTuple):
    outputs: int
    inputs: int
    bias: bool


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
    head: Literal["tokens", "labels"] | None = "tokens"
    labels: int = 0
    encoder: EncoderSpec | None = None
    default_length: int | None = None
    """What sentence-transformers cuts texts to, where that is less than `max_length`."""

    def projections(self) -> dict[str, Projection]:
        """The layers' matrices, which are what an adapter may change."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = (
            Projection(queries, hidden, self.qkv_bias),
            Projection(keys, hidden, self.qkv_bias),
            Projection(keys, hidden, self.qkv_bias),
            Projection(hidden, queries, self.output_bias),
            Projection(hidden, mlp, self.mlp_bias),
            Projection(mlp, hidden, self.mlp_bias),
            Projection(mlp, hidden, self.mlp_bias),
        )
        names = _DECODER_MATRICES if self.encoder is None else _ENCODER_MATRICES
        return {
            name.format(layer): size
            for layer in range(len(self.layers))
            for name, size in zip(names, sizes, strict=False)
        }

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor that the model reads, named as in transformers less the model's prefix."""
        shapes = self._decoder_shapes() if self.encoder is None else self._bert_shapes(self.encoder)
        for name, (outputs, inputs, bias) in (self.projections() | self._head()).items():
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    def _decoder_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden_size
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        return {"embed_tokens.weight": (self.vocab_size, hidden), "norm.weight": (hidden,)} | {
            f"layers.{layer}.{name}.weight": (size,)
            for layer in range(len(self.layers))
            for name, size in norms.items()
        }

    def _bert_shapes(self, encoder: EncoderSpec) -> dict[str, Shape]:
        hidden = self.hidden_size
        tables = {
            "word": self.vocab_size,
            "position": encoder.positions,
            "token_type": encoder.segments,
        }
        norms = ["embeddings"] + [
            f"encoder.layer.{layer}.{name}"
            for layer in range(len(self.layers))
            for name in ("attention.output", "output")
        ]
        return {
            f"embeddings.{name}_embeddings.weight": (size, hidden) for name, size in tables.items()
        } | {f"{name}.LayerNorm.{part}": (hidden,) for name in norms for part in ("weight", "bias")}

    def _head(self) -> dict[str, Projection]:
        hidden = self.hidden_size
        if self.head == "tokens" and not self.tied_head:
            return {"lm_head": Projection(self.vocab_size, hidden, False)}
        if self.head != "labels":
            return {}
        if self.encoder is None:
            return {"score": Projection(self.labels, hidden, False)}
        return {  # RoBERTa stores the same two as `classifier.dense` and `classifier.out_proj`
            "pooler.dense": Projection(hidden, hidden, True),
            "classifier": Projection(self.labels, hidden, True),
        }


class StoredTensor(Struct, frozen=True, array_like=True):
    file: str
    key: str


TensorIndex = dict[str, StoredTensor]
"""Where each of `ModelSpec.tensor_shapes()` is stored."""


class LowRankPair(Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to a projection. The two are keys in the adapter's file."""

    down: str
    up: str
    scale: float


class AdapterSpec(Struct, frozen=True, kw_only=True):
    """A LoRA adapter that has been checked against the model."""

    file: str
    """A .safetensors or a .bin file."""
    stamp: tuple[int, int]
    """Its size and `st_mtime_ns` when it was checked."""
    rank: int
    """The highest of its pairs'."""
    pairs: dict[str, LowRankPair]
    """By the names of `ModelSpec.projections()`."""
    on_backbone: bool
    """It was trained on the model without its head, to embed."""
