"""Gemma 4: heads sized by layer, K as V, experts beside the MLP, shared KV and per-layer inputs."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.shapes.pointwise import RMSNormShape
from aioinfer.layers.attention import Attention, QKNorm
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import FusedMoE, Router
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.decoder import ResidualDecoder
from aioinfer.models.family import Family
from aioinfer.models.gemma import Normed
from aioinfer.models.gemma4_media import Gemma4Vision as Gemma4Vision
from aioinfer.models.hf_config import KINDS, Positive, activation, dtype, read_layer_rope, setting
from aioinfer.models.llama import MoESpec
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation, Routing
from aioinfer.specs.parallel import Split

_GELU = Activation("gelu_tanh")


class LayerType(Struct, frozen=True, kw_only=True):
    """The attention settings of one type of layer: sliding-window or global."""

    attention: AttentionSpec
    rope: RopeSpec
    kv_heads: int
    head_dim: int
    k_is_v: bool


class Gemma4Spec(ModelSpec, frozen=True, kw_only=True):
    kinds: dict[str, LayerType]
    layers: tuple[str, ...]
    heads: int
    mlp_size: int
    norm_eps: float
    bias: bool
    logit_cap: float | None
    experts: MoESpec | None
    first_kv_shared_layer: int
    """The first KV-shared layer. Each such layer reuses the last earlier layer of its type."""
    kv_shared_mlp_size: int
    layer_input_size: int
    """The size of each layer's own input embedding, or 0 if there are none."""
    pad_token: int
    """The token whose per-layer embeddings the tokens of images, video and audio use."""

    def kv_owner(self, index: int) -> int:
        if index < self.first_kv_shared_layer:
            return index
        return max(
            n for n in range(self.first_kv_shared_layer) if self.layers[n] == self.layers[index]
        )

    @property
    def shared_kinds(self) -> list[str]:
        return sorted({*self.layers[self.first_kv_shared_layer :]})


@dataclass(slots=True)
class Shared:
    """The values that pass from layer to layer beside x."""

    kv: dict[str, Tensor]
    """For each type of layer, the K and V that its KV-shared layers reuse."""
    embeddings: Tensor | None = None
    inputs: dict[int, Tensor] = field(default_factory=dict)
    """The per-layer inputs of this stage's layers, which are made from `embeddings`."""


_Stream = tuple[Tensor, Tensor | None, Shared]


def _norm(spec: Gemma4Spec, b: Builder) -> RMSNorm:
    return RMSNorm(b, spec.hidden_size, spec.norm_eps)


class SelfAttention:
    """Attention. A KV-shared layer gets an earlier layer's K and V, and caches them again.

    Writing them twice is little work, and lets a pipeline stage without that earlier layer keep
    them in a cache of its own.
    """

    def __init__(
        self, spec: Gemma4Spec, layers: Builder, index: int, caches: dict[int, int | None]
    ) -> None:
        """`caches` holds this stage's caches so far, by the layer whose K and V are in them."""
        self._name = spec.layers[index]
        owner = spec.kv_owner(index)
        kind = spec.kinds[self._name]
        b = layers / index / "self_attn"
        heads = b.split_heads(spec.heads, kind.kv_heads)
        queries, kv = (each.times(kind.head_dim) for each in heads)
        self._is_kv_shared = owner != index
        self._shares_its_kv = not self._is_kv_shared and owner in map(
            spec.kv_owner, range(spec.first_kv_shared_layer, len(spec.layers))
        )
        names = () if self._is_kv_shared else ("k_proj",) if kind.k_is_v else ("k_proj", "v_proj")
        outputs = ("q_proj", queries), *((name, kv) for name in names)
        self._qkv_proj = ColumnParallelLinear(b, spec.hidden_size, *outputs, bias=spec.bias)
        k_norm = layers / owner / "self_attn.k_norm"
        qk_norm = QKNorm.read(b, kind.head_dim, spec.norm_eps, k_norm=k_norm)
        self._attn = Attention(
            b, heads, kind.head_dim, kind.attention, kind.rope, qk_norm, cache=caches.get(owner)
        )
        caches[owner] = self._attn.cache
        self._o_proj = RowParallelLinear(b, "o_proj", queries, spec.hidden_size, spec.bias)
        self._queries = len(queries.own)
        self._kv = len(kv.own)
        self._head_dim = kind.head_dim
        self._eps = spec.norm_eps

    def __call__(self, x: Tensor, shared_kv: dict[str, Tensor], ctx: ForwardContext) -> Tensor:
        y = self._qkv_proj(x, ctx)
        if self._is_kv_shared:
            qkv = torch.cat([y, shared_kv[self._name]], 1)
        else:
            values = y[:, -self._kv :].unflatten(1, (-1, self._head_dim))
            values = F.rms_norm(values, [self._head_dim], eps=self._eps).flatten(1)
            qkv = torch.cat([y[:, : self._queries + self._kv], values], 1)
        if self._shares_its_kv:
            shared_kv[self._name] = qkv[:, self._queries :].clone()  # RoPE may work in place
        return self._o_proj(self._attn(qkv, ctx), ctx)


class Experts:
    """The routed experts, which run beside the dense MLP. Each of the two has its own norms."""

    def __init__(self, spec: Gemma4Spec, moe: MoESpec, b: Builder) -> None:
        hidden = spec.hidden_size
        router = b / "router"
        self._router_scale = b.derived(lambda x: x * hidden**-0.5, router.read("scale", hidden))
        self._eps = spec.norm_eps
        self._norm_shape = RMSNormShape(size=hidden)
        b.uses(self._norm_shape)
        scales = router.param("per_expert_scale", moe.count, dtype=torch.float32)
        self._router = Router(router / "proj", hidden, moe.count, moe.routing, expert_scales=scales)
        self._before = _norm(spec, b / "pre_feedforward_layernorm_2")
        self._experts = FusedMoE(
            b / "experts", hidden, moe.size, moe.count, moe.routing.top_k, _GELU
        )
        self._after = _norm(spec, b / "post_feedforward_layernorm_2")
        self._after_dense = _norm(spec, b / "post_feedforward_layernorm_1")
        self._collectives = b.collectives

    def __call__(self, dense: Tensor, stream: Tensor, ctx: ForwardContext) -> Tensor:
        add_rms_norm = ctx.kernels[self._norm_shape].add_rms_norm
        for_router, _ = add_rms_norm(stream, None, self._router_scale, self._eps)
        y = self._experts(self._before(stream, None, ctx)[0], *self._router(for_router, ctx), ctx)
        y, _ = self._after(self._collectives.all_reduce(y), None, ctx)
        return y.add_(self._after_dense(dense, None, ctx)[0])


class Layer:
    def __init__(
        self, spec: Gemma4Spec, layers: Builder, index: int, caches: dict[int, int | None]
    ) -> None:
        b = layers / index
        hidden = spec.hidden_size
        self._attention = SelfAttention(spec, layers, index, caches)
        self._input_norm = _norm(spec, b / "input_layernorm")
        self._after_attention = _norm(spec, b / "post_attention_layernorm")
        self._mlp_norm = _norm(spec, b / "pre_feedforward_layernorm")
        size = spec.mlp_size if index < spec.first_kv_shared_layer else spec.kv_shared_mlp_size
        self._mlp = MLP(b / "mlp", hidden, size, _GELU)
        self._experts = None if spec.experts is None else Experts(spec, spec.experts, b)
        self._after_mlp = _norm(spec, b / "post_feedforward_layernorm")
        self._scalar = b.param("layer_scalar", 1)
        self._index = index
        if size := spec.layer_input_size:
            self._gate = ColumnParallelLinear(b, hidden, ("per_layer_input_gate", size))
            self._projection = Normed(
                ColumnParallelLinear(b, size, ("per_layer_projection", hidden)),
                _norm(spec, b / "post_per_layer_input_norm"),
            )

    def __call__(
        self, x: Tensor, residual: Tensor | None, shared: Shared, ctx: ForwardContext
    ) -> _Stream:
        x, residual = self._input_norm(x, residual, ctx)
        x, _ = self._after_attention(self._attention(x, shared.kv, ctx), None, ctx)
        x, residual = self._mlp_norm(x, residual, ctx)
        x = self._mlp(x, ctx)
        if self._experts is not None:
            x = self._experts(x, residual, ctx)
        x, _ = self._after_mlp(x, None, ctx)
        if shared.inputs:
            gate = F.gelu(self._gate(residual.add_(x), ctx), approximate="tanh")
            x = self._projection(gate.mul_(shared.inputs[self._index]), ctx)
        return x.mul_(self._scalar), residual.mul_(self._scalar), shared


class LayerInputs:
    """Per-layer inputs: each layer's own token embedding, plus a projection of the main one."""

    def __init__(self, spec: Gemma4Spec, b: Builder) -> None:
        self._layers = b.parallel.own_layers(len(spec.layers))
        size = spec.layer_input_size
        own = Split(len(spec.layers), self._layers).times(size)
        self._embed_tokens = VocabParallelEmbedding(
            b / "embed_tokens_per_layer", spec.vocab_size, own
        )
        projection = b.table("per_layer_model_projection.weight", own, spec.hidden_size)
        self._project = b.dense(projection, len(own.own), spec.hidden_size)
        self._norm = RMSNorm(b / "per_layer_projection_norm", size, spec.norm_eps)
        self._size = size
        self._hidden_size = spec.hidden_size
        self._pad_token = spec.pad_token

    def __call__(self, embeddings: Tensor, ctx: ForwardContext) -> dict[int, Tensor]:
        projected = self._project(embeddings).mul_(self._hidden_size**-0.5)
        inputs, _ = self._norm(projected.view(-1, self._size), None, ctx)
        tokens = ctx.batches[0].tokens
        media = ctx.batches[0].media
        if media is not None:
            tokens = tokens.masked_fill(media.is_media[:, 0], self._pad_token)
        own = self._embed_tokens(tokens).view_as(inputs)
        inputs = inputs.add_(own, alpha=self._size**0.5).mul_(0.5**0.5)
        by_layer = inputs.view(len(embeddings), -1, self._size).unbind(1)
        return dict(zip(self._layers, by_layer, strict=True))


class Gemma4Model(ResidualDecoder[Shared]):
    """Between stages, the embeddings and the shared keys and values travel beside x."""

    def __init__(self, b: Builder, spec: Gemma4Spec) -> None:
        caches: dict[int, int | None] = {}

        def layer(_: Builder, index: int) -> Layer:
            return Layer(spec, b / self.LAYERS, index, caches)

        depth = len(spec.layers)
        hidden = spec.hidden_size
        super().__init__(b, spec, depth, layer, partial(_norm, spec), hidden**0.5, spec.logit_cap)
        self._inputs = LayerInputs(spec, b) if spec.layer_input_size else None
        self._embeddings_size = hidden if self._inputs else 0
        self._kv_sizes = {}
        for name in spec.shared_kinds:
            kind = spec.kinds[name]
            kv_heads = len(b.split_heads(spec.heads, kind.kv_heads).kv.own)
            self._kv_sizes[name] = 2 * kv_heads * kind.head_dim
        self.stream_size = hidden + self._embeddings_size + sum(self._kv_sizes.values())

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> _Stream:
        if self._inputs is None:
            return embeddings, None, Shared({})
        # x becomes the residual, which is added to in place.
        return embeddings.clone(), None, Shared({}, embeddings, self._inputs(embeddings, ctx))

    def send(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        x, residual, shared = stream
        embeddings = [] if shared.embeddings is None else [shared.embeddings]
        kv = (
            shared.kv[name] if name in shared.kv else x.new_zeros(len(x), size)
            for name, size in self._kv_sizes.items()
        )
        return torch.cat([self.hidden_state(x, residual), *embeddings, *kv], 1)

    def receive(self, sent: Tensor, ctx: ForwardContext) -> _Stream:
        sizes = [self.spec.hidden_size, self._embeddings_size, *self._kv_sizes.values()]
        x, embeddings, *kv = torch.split(sent, sizes, 1)
        shared = Shared(dict(zip(self._kv_sizes, kv, strict=True)))
        if self._inputs is not None:
            shared.embeddings = embeddings.contiguous()
            shared.inputs = self._inputs(shared.embeddings, ctx)
        return x.contiguous(), None, shared


class _Settings(Struct):
    num_hidden_layers: Count
    layer_types: list[str]
    sliding_window: Count
    num_kv_shared_layers: Annotated[int, Meta(ge=0)]
    final_logit_softcapping: Positive | None
    # The unified models' config has neither of these.
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = None
    enable_moe_block: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Gemma4(Family[Gemma4Spec]):
    ignored: tuple[str, ...] = ("vision_*", "embed_vision.*", "audio_*", "embed_audio.*")

    Spec: ClassVar[type[ModelSpec]] = Gemma4Spec

    def build(self, b: Builder, spec: Gemma4Spec) -> Network:
        return Gemma4Model(b, spec)

    def unread(self, spec: Gemma4Spec) -> tuple[str, ...]:
        """Checkpoints hold projections for the layers that share another's keys and values."""
        kv_shared = range(spec.first_kv_shared_layer, len(spec.layers))
        return (*self.ignored, *(f"layers.{index}.self_attn.[kv]_*" for index in kv_shared))

    def describe(self, config: Any) -> Gemma4Spec:
        stated = msgspec.convert(config, _Settings, from_attributes=True)
        layers = tuple(stated.layer_types)
        depth = stated.num_hidden_layers
        first_kv_shared_layer = depth - stated.num_kv_shared_layers
        if config.use_bidirectional_attention == "all":
            raise UnsupportedError("its attention is not causal, as a decoder's must be here")
        if len(layers) != depth or not {*layers} <= {*KINDS}:
            raise UnsupportedError(f"layer_types must be {' or '.join(KINDS)} for each layer")
        if first_kv_shared_layer < 1 or {*layers} != {*layers[:first_kv_shared_layer]}:
            raise UnsupportedError("num_kv_shared_layers leaves a layer with no keys to share")
        if (
            stated.hidden_size_per_layer_input
            and config.vocab_size_per_layer_input != config.vocab_size
        ):
            raise UnsupportedError("vocab_size_per_layer_input is not the vocab_size")
        activation(config, "hidden_activation", "gelu_tanh")
        return Gemma4Spec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=config.max_position_embeddings,
            dtype=dtype(config),
            overflows_float16=True,
            tied_head=config.tie_word_embeddings,
            kinds={name: _kind(config, name, stated.sliding_window) for name in sorted({*layers})},
            layers=layers,
            heads=config.num_attention_heads,
            mlp_size=config.intermediate_size,
            norm_eps=config.rms_norm_eps,
            bias=config.attention_bias,
            logit_cap=stated.final_logit_softcapping,
            experts=_experts(config) if stated.enable_moe_block else None,
            first_kv_shared_layer=first_kv_shared_layer,
            kv_shared_mlp_size=config.intermediate_size * (2 if config.use_double_wide_mlp else 1),
            layer_input_size=stated.hidden_size_per_layer_input or 0,
            pad_token=config.pad_token_id or 0,
        )


def _kind(config: Any, name: str, window: int) -> LayerType:
    own = [config.per_layer_config[n] for n, each in enumerate(config.layer_types) if each == name]
    sizes = {(setting(x, "num_key_value_heads", Count), setting(x, "head_dim", Count)) for x in own}
    (kv_heads, head_dim), *others = sizes
    if others or head_dim % 2 or config.num_attention_heads % kv_heads:
        raise UnsupportedError(f"the heads of its {name} layers make no sense: {sorted(sizes)}")
    is_global = name == "full_attention"
    return LayerType(
        attention=AttentionSpec(
            scale=1.0,
            window=None if is_global else window,
            whole_images=not is_global and config.use_bidirectional_attention == "vision",
        ),
        rope=read_layer_rope(own[0], config.rope_parameters.get(name), head_dim, partial=False),
        kv_heads=kv_heads,
        head_dim=head_dim,
        k_is_v=is_global and config.attention_k_eq_v,
    )


def _experts(config: Any) -> MoESpec:
    count = setting(config, "num_experts", Annotated[int, Meta(ge=1, le=1024)])
    top_k = setting(config, "top_k_experts", Annotated[int, Meta(ge=1, le=count)])
    return MoESpec(
        count=count,
        size=setting(config, "moe_intermediate_size", Count),
        routing=Routing(top_k=top_k),
        layers=frozenset(range(config.num_hidden_layers)),
    )
