"""A model in plain numbers: all that a rank needs to build it, without transformers."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple

from msgspec import Struct

from aioinfer.config import DType

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Storage = Literal["fp8", "awq", "gptq", "gptq_v2", "pack-quantized"]

_BERT_MATRICES = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *(f"{name}.dense" for name in ("attention.output", "intermediate", "output")),
)


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than this many positions away."""
    soft_cap: float | None = None
    rope: int | None = 0
    """Which of the model's `ropes` turns its queries and keys, if any does."""


class RopeSpec(Struct, frozen=True, kw_only=True):
    frequencies: tuple[float, ...]
    """In radians per position, with any scaling applied. Each turns two of a head's values."""
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's, for a server whose contexts may be longer than `long_after`."""
    long_after: int = 0


class ExpertSpec(Struct, frozen=True, kw_only=True):
    """A router that picks a few small gated MLPs for each token, in place of one large one."""

    count: int
    top_k: int
    size: int
    """What `mlp_size` is to a dense layer."""
    renormalize: bool
    """Whether the chosen experts' probabilities are scaled to add up to 1."""
    layers: frozenset[int]
    shared_size: int = 0
    """Of an expert that every token goes through, behind a gate of its own."""


class Quantization(Struct, frozen=True, kw_only=True):
    """How the layers' matrices are kept in memory, and how the checkpoint stores them."""

    kind: Literal["float8", "int4"]
    group: int | None = None
    """The inputs that share a scale. None if all of a row's do."""
    storage: Storage | None = None
    """None for a 16-bit checkpoint, which is quantized while it loads."""
    block_rows: int = 1
    """The outputs that share a stored scale."""
    symmetric: bool = False
    """No zero points are stored, since all are 8."""
    act_order: bool = False
    """A group's inputs are scattered over the row, and a stored table says where."""
    skipped: frozenset[str] = frozenset()
    """The matrices that config.json lists as unquantized. Stored tensors overrule it."""


class EncoderSpec(Struct, frozen=True, kw_only=True):
    """What BERT has in place of RoPE and a gated MLP."""

    positions: int
    first_position: int = 0
    """The line of the position table that a text starts at."""
    segments: int


class Projection(NamedTuple):
    outputs: int
    inputs: int
    bias: bool


class Naming(Struct, frozen=True):
    """How a family's checkpoints differ from Llama's in what they call things."""

    words: dict[str, str] = {}
    """Theirs for ours. Projections that get the same name are stacked in one matrix."""
    transposed: bool = False
    """Whether the layers' matrices are stored as [inputs, outputs]."""

    def of(self, name: str) -> str:
        return ".".join(self.words.get(word, word) for word in name.split("."))

    def stacks(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[str, range]]:
        """From each of their names to ours, with the outputs that each of ours has there."""
        stacks: dict[str, dict[str, range]] = {}
        for name, (outputs, *_) in shapes.items():
            parts = stacks.setdefault(self.of(name), {})
            first = sum(map(len, parts.values()))
            parts[name] = range(first, first + outputs)
        return stacks


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[AttentionSpec, ...]
    norm_eps: float
    ropes: tuple[RopeSpec, ...] = ()
    max_length: int
    dtype: DType
    activation: Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sandwich_norms: bool = False
    """Attention and the MLP each have a norm after them too."""
    norm_offset: float = 0.0
    """Added to every norm's stored weights."""
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    overflows_float16: bool = False
    tied_head: bool = False
    head: Literal["tokens", "labels"] | None = "tokens"
    labels: int = 0
    learned_positions: int = 0
    """The lines of GPT-2's position table. Such a decoder has LayerNorm and an MLP with no gate."""
    encoder: EncoderSpec | None = None
    experts: ExpertSpec | None = None
    quantization: Quantization | None = None
    naming: Naming = Naming()
    default_length: int | None = None
    """The longest context unless a flag says otherwise, where that is less than `max_length`."""

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def projections(self) -> dict[str, Projection]:
        """The matrices that every token goes through, which are what an adapter may change."""
        return {
            name: size
            for layer in range(len(self.layers))
            for name, size in self._projections(layer).items()
        }

    def matrices(self) -> dict[str, Projection]:
        """Those and the routed experts', which are what may be quantized."""
        matrices = self.projections()
        if experts := self.experts:
            for layer, expert in product(sorted(experts.layers), range(experts.count)):
                matrices |= self._mlp(f"layers.{layer}.mlp.experts.{expert}", experts.size)
        return matrices

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor that the model reads, named as in Llama or BERT less the model's prefix."""
        shapes = self._decoder_shapes() if self.encoder is None else self._bert_shapes(self.encoder)
        for name, (outputs, inputs, bias) in (self.matrices() | self._head()).items():
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    def _projections(self, layer: int) -> dict[str, Projection]:
        hidden = self.hidden_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = [Projection(outputs, hidden, self.qkv_bias) for outputs in (queries, keys, keys)]
        sizes.append(Projection(hidden, queries, self.output_bias))
        if self.encoder is not None:
            sizes += self._mlp("", self.mlp_size).values()
            names = (f"encoder.layer.{layer}.{name}" for name in _BERT_MATRICES)
            return dict(zip(names, sizes, strict=True))
        names = (f"layers.{layer}.self_attn.{name}_proj" for name in "qkvo")
        projections = dict(zip(names, sizes, strict=True))
        if self.experts is None or layer not in self.experts.layers:
            projections |= self._mlp(f"layers.{layer}.mlp", self.mlp_size)
        elif self.experts.shared_size:
            projections |= self._mlp(f"layers.{layer}.mlp.shared_expert", self.experts.shared_size)
        return projections

    def _mlp(self, name: str, size: int) -> dict[str, Projection]:
        up = Projection(size, self.hidden_size, self.mlp_bias)
        down = Projection(self.hidden_size, size, self.mlp_bias)
        gate = {} if self.encoder or self.learned_positions else {f"{name}.gate_proj": up}
        return gate | {f"{name}.up_proj": up, f"{name}.down_proj": down}

    def _decoder_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden_size
        sizes = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.sandwich_norms:
            sizes |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
        if self.qk_norm:
            sizes |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        norms = {"norm": hidden} | {
            f"layers.{layer}.{name}": size
            for layer in range(len(self.layers))
            for name, size in sizes.items()
        }
        shapes: dict[str, Shape] = {"embed_tokens.weight": (self.vocab_size, hidden)}
        shapes |= {f"{name}.weight": (size,) for name, size in norms.items()}
        if self.learned_positions:
            shapes["embed_positions.weight"] = (self.learned_positions, hidden)
            shapes |= {f"{name}.bias": (size,) for name, size in norms.items()}
        if experts := self.experts:
            for layer in sorted(experts.layers):
                shapes[f"layers.{layer}.mlp.gate.weight"] = (experts.count, hidden)
                if experts.shared_size:
                    shapes[f"layers.{layer}.mlp.shared_expert_gate.weight"] = (1, hidden)
        return shapes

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
    first: int = 0
    """Where a projection's outputs start, in a matrix that stacks several."""
    transposed: bool = False


TensorIndex = dict[str, StoredTensor]
"""Where each of `ModelSpec.tensor_shapes()` is stored."""


class LowRankPair(Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to a projection. The two are keys in the adapter's file."""

    down: str
    up: str
    scale: float
    first: int = 0
    """Where the projection's outputs start in `up`, if the checkpoint stacks several."""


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
