"""Llama's decoder, with the switches that turn it into most other families."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention, QKNorm, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.layers.gated_attention import GatedSelfAttention
from aioinfer.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    replicated,
)
from aioinfer.layers.mlp import MLP, MLP_NAMES
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router, SparseMLP
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.decoder import DecoderLayer, DecoderModel, Layer
from aioinfer.models.family import Family
from aioinfer.models.hf_config import (
    KINDS,
    Rope,
    activation,
    dtype,
    read_layer_rope,
    read_rope,
    setting,
)
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation, Routing

Switch = bool | str
"""A constant, or the name of the setting in config.json that holds the value."""


class MoESpec(Struct, frozen=True, kw_only=True):
    count: int
    size: int
    """The intermediate size of each expert."""
    routing: Routing
    layers: frozenset[int]
    shared_size: int = 0
    """The intermediate size of the shared expert, or 0 if there is none."""


class LlamaSpec(ModelSpec, frozen=True, kw_only=True):
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[AttentionSpec, ...]
    ropes: tuple[RopeSpec, ...]
    norm_eps: float
    norm_offset: float = 0.0
    """A constant that is added to every norm's stored weights."""
    activation: Activation = Activation()
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: MoESpec | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    def rope_of(self, index: int) -> RopeSpec | None:
        return None if (rope := self.layers[index].rope) is None else self.ropes[rope]


@dataclass(frozen=True)
class Experts:
    """The names of a family's MoE settings in config.json."""

    count: str = "num_experts"
    _: KW_ONLY
    size: str = "moe_intermediate_size"
    renormalize: Switch = "norm_topk_prob"
    shared_size: str | None = None
    has_dense_layers: bool = False
    """Whether `decoder_sparse_step` and `mlp_only_layers` may leave some layers dense."""
    transposed: bool = False
    """Whether the publisher stacks the experts as [experts, inputs, outputs]."""

    def describe(self, config: Any) -> MoESpec | None:
        count = setting(config, self.count, Annotated[int, Meta(ge=1, le=1024)])
        top_k = setting(config, "num_experts_per_tok", Annotated[int, Meta(ge=1, le=count)])
        layers = set(range(config.num_hidden_layers))
        if self.has_dense_layers:
            step = setting(config, "decoder_sparse_step", Count)
            layers = {n for n in layers if (n + 1) % step == 0} - set(config.mlp_only_layers or ())
        spec = MoESpec(
            count=count,
            size=setting(config, self.size, Count),
            routing=Routing(top_k=top_k, renormalize=_is_on(config, self.renormalize)),
            layers=frozenset(layers),
            shared_size=setting(config, self.shared_size, Count) if self.shared_size else 0,
        )
        return spec if layers else None


@dataclass(frozen=True, kw_only=True)
class Llama(Family[LlamaSpec]):
    attention_bias: Switch = False
    qkv_bias: Switch = False
    """Whether q, k and v have biases while the output projection has none."""
    mlp_bias: Switch = False
    qk_norm: bool = False
    sliding_window: bool = False
    """Whether `sliding_window` means anything. Configs of other families carry stray ones."""
    partial_rope: bool = False
    rope_by_layer_type: bool = False
    """Whether `rope_parameters` may have a RoPE for each of `layer_types`. These families' configs
    state their context length with any scaling already included."""
    rope_layers: str | None = None
    """The setting that says for each layer whether it has RoPE. Without one, all have."""
    experts: Experts | None = None
    fused: bool = False
    """The checkpoint stacks its projections as `qkv_proj` and `gate_up_proj`."""
    mixtral_names: bool = False

    Spec: ClassVar[type[ModelSpec]] = LlamaSpec

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        layer = partial(self.layer, spec)
        norm = partial(self.norm, spec)
        depth = len(spec.layers)
        return DecoderModel(b, spec, depth, layer, norm, spec.embedding_scale, spec.logit_cap)

    def layer(self, spec: LlamaSpec, b: Builder, index: int) -> Layer:
        return DecoderLayer(
            self.norm(spec, b / "input_layernorm"),
            self.attention(spec, b / "self_attn", index),
            self.norm(spec, b / "post_attention_layernorm"),
            self.mlp(spec, b, index),
        )

    def norm(self, spec: LlamaSpec, b: Builder) -> RMSNorm:
        return RMSNorm(b, spec.hidden_size, spec.norm_eps, spec.norm_offset)

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        return self.self_attention(spec, b, index, spec.hidden_size)

    def self_attention(self, spec: LlamaSpec, b: Builder, index: int, inputs: int) -> SelfAttention:
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.kv_heads)
        names = ["qkv_proj"] * 3 if self.fused else ["q_proj", "k_proj", "v_proj"]
        qk_norm = self.query_key_norm(spec, b)
        return SelfAttention(
            QKVParallelLinear(b, inputs, heads, head_dim, spec.qkv_bias, names),
            Attention(b, heads, head_dim, spec.layers[index], spec.rope_of(index), qk_norm),
            RowParallelLinear(b, "o_proj", heads.queries.times(head_dim), hidden, spec.output_bias),
        )

    def query_key_norm(self, spec: LlamaSpec, b: Builder) -> QKNorm | None:
        if not spec.qk_norm:
            return None
        return QKNorm.read(b, spec.head_dim, spec.norm_eps, spec.norm_offset)

    def gated_attention(
        self,
        spec: LlamaSpec,
        b: Builder,
        index: int,
        gate_name: str,
        activate: Callable[[Tensor], Tensor],
        per_head: bool,
    ) -> Module:
        """Attention with an output gate for each head, or else for each value."""
        plain = self.self_attention(spec, b, index, spec.hidden_size)
        heads = b.split_heads(spec.heads, spec.kv_heads).queries
        gates = heads if per_head else heads.times(spec.head_dim)
        gate_proj = ColumnParallelLinear(b, spec.hidden_size, (gate_name, gates))
        return GatedSelfAttention(plain.qkv_proj, plain.attn, gate_proj, activate, plain.o_proj)

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        """Build a layer's MLP or MoE block. `b` is the layer's builder."""
        hidden = spec.hidden_size
        moe = spec.experts
        act = spec.activation
        if moe is None or index not in moe.layers:
            names = ("gate_up_proj", "gate_up_proj", "down_proj") if self.fused else MLP_NAMES
            return MLP(b / "mlp", hidden, spec.mlp_size, act, spec.mlp_bias, names)

        if self.mixtral_names and not b.has("mlp.gate.weight"):
            b = b / "block_sparse_moe"
            storage = ExpertStorage(names=("w1", "w3", "w2"))
        else:
            b = b / "mlp"
            storage = ExpertStorage(transposed=bool(self.experts and self.experts.transposed))
        router = Router(b / "gate", hidden, moe.count, moe.routing)
        experts = FusedMoE(
            b / "experts", hidden, moe.size, moe.count, moe.routing.top_k, act, storage
        )
        if not moe.shared_size:
            return SparseMLP(b.collectives, router, experts)
        shared = MLP(b / "shared_expert", hidden, moe.shared_size, act, reduce=False)
        gate = replicated(b / "shared_expert_gate", hidden, 1)
        return SparseMLP(b.collectives, router, experts, shared, gate)

    def describe(self, config: Any) -> LlamaSpec:
        bidirectional = getattr(config, "use_bidirectional_attention", False)
        causal = not bidirectional and getattr(config, "is_causal", True) is not False
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if heads % kv_heads:
            raise UnsupportedError(
                f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads "
                f"({kv_heads})"
            )
        if head_dim % 2 or not 2 <= head_dim <= 4096:
            raise UnsupportedError(f"head_dim is {head_dim}, and must be even and from 2 to 4096")
        windows = self._windows(config)
        if not causal:  # transformers' window is then a radius, and includes the key at its end.
            windows = [window + 1 if window else window for window in windows]
        ropes, rope_of_layer = self._ropes(config, head_dim)
        max_length = self._max_length(config)
        return LlamaSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layers=tuple(
                AttentionSpec(scale=head_dim**-0.5, causal=causal, window=window, rope=rope)
                for window, rope in zip(windows, rope_of_layer, strict=True)
            ),
            norm_eps=config.rms_norm_eps,
            ropes=ropes,
            max_length=max_length,
            default_length=min(ropes[0].long_after, max_length) or None,
            dtype=dtype(config),
            encoder=not causal,
            activation=self._activation(config),
            qkv_bias=_is_on(config, self.attention_bias) or _is_on(config, self.qkv_bias),
            output_bias=_is_on(config, self.attention_bias),
            mlp_bias=_is_on(config, self.mlp_bias),
            qk_norm=self.qk_norm,
            tied_head=config.tie_word_embeddings,
            experts=self.experts.describe(config) if self.experts else None,
        )

    def _activation(self, config: Any) -> Activation:
        activation(config, "hidden_act", "silu")
        return Activation("silu")

    def _max_length(self, config: Any) -> int:
        if self.rope_by_layer_type:
            return int(config.max_position_embeddings)
        rope = msgspec.convert(config.rope_parameters, Rope)
        return rope.max_length(config.max_position_embeddings)

    def _ropes(self, config: Any, head_dim: int) -> tuple[tuple[RopeSpec, ...], list[int | None]]:
        """The model's distinct RoPEs, and for each layer the index of its own, or None."""
        layers = config.num_hidden_layers
        stated = config.rope_parameters
        if self.rope_by_layer_type and stated.keys() & KINDS:
            return self._layer_ropes(config, head_dim)
        rope = read_rope(config, stated, head_dim, self.partial_rope)
        if self.rope_layers is None:
            return (rope,), [0] * layers
        has_rope = setting(config, self.rope_layers, Annotated[list[int], Meta(min_length=layers)])
        return (rope,), [0 if has else None for has in has_rope[:layers]]

    def _layer_ropes(
        self, config: Any, head_dim: int
    ) -> tuple[tuple[RopeSpec, ...], list[int | None]]:
        stated = config.rope_parameters
        kinds = [kind for kind in KINDS if kind in stated or kind in config.layer_types]
        # Laguna XS repeats this one setting of its global layers' RoPE beside them.
        if stated.keys() - {"original_max_position_embeddings"} != {*kinds}:
            raise UnsupportedError(f"rope_parameters must hold only {' and '.join(kinds)}")
        ropes = (read_layer_rope(config, stated[x], head_dim, self.partial_rope) for x in kinds)
        return (*ropes,), [kinds.index(x) if x in kinds else None for x in config.layer_types]

    def _windows(self, config: Any) -> list[int | None]:
        layers = config.num_hidden_layers
        window = config.sliding_window if self.sliding_window else None
        windows = {"full_attention": None, "sliding_attention": window}
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        if len(kinds) != layers or not all(kind in windows for kind in kinds):
            raise UnsupportedError(
                f"layer_types must be {' or '.join(windows)} for each of the {layers} layers"
            )
        if window is not None and window < 1 and "sliding_attention" in kinds:
            raise UnsupportedError(f"sliding_window is {window}, and must be positive or null")
        return [windows[kind] for kind in kinds]


def _is_on(config: Any, switch: Switch) -> bool:
    return switch if isinstance(switch, bool) else bool(getattr(config, switch))
