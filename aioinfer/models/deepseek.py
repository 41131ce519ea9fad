"""DeepSeek V3's decoder: latent attention, and experts chosen by sigmoid within groups.

Kimi K2 and GLM-4.7-Flash are the same network. DeepSeek V3.2 adds an indexer to each layer's
attention, and GLM-5 may share one indexer among several layers.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.mla import IndexerSpec, LatentAttention, MLASpec
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import FusedMoE, Router, SparseMLP
from aioinfer.layers.norm import RMSNorm
from aioinfer.models import hf_config
from aioinfer.models.decoder import DecoderLayer, Layer, ResidualDecoder
from aioinfer.models.draft_head import MtpNames, MultiTokenPredictor
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Positive, Rope, activation, dtype, read_rope, setting
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation, Routing

_EvenSize = Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
_Amount = Annotated[int, Meta(ge=0, le=4096)]


class _Fixed(Struct):
    """Settings of the publishers' own code, which transformers takes to have these values."""

    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1


class DeepseekMoESpec(Struct, frozen=True, kw_only=True):
    count: int
    size: int
    shared_size: int
    routing: Routing
    layers: frozenset[int]
    activation: Activation = Activation("silu")

    @classmethod
    def read(cls, config: Any) -> "DeepseekMoESpec":
        msgspec.convert(config, _Fixed, from_attributes=True)
        count = setting(config, "n_routed_experts", Annotated[int, Meta(ge=1, le=1024)])
        groups = setting(config, "n_group", Count)
        if count % groups or (groups > 1 and count < 2 * groups):
            raise UnsupportedError(
                f"n_group ({groups}) must divide n_routed_experts ({count}) into groups of 2 "
                "or more"
            )
        top_groups = setting(config, "topk_group", Annotated[int, Meta(ge=1, le=groups)])
        choosable = Annotated[int, Meta(ge=1, le=count // groups * top_groups)]
        size = setting(config, "moe_intermediate_size", Count)
        if getattr(config, "mlp_layer_types", None) is None:
            dense = setting(config, "first_k_dense_replace", _Amount)
            layers = frozenset(range(dense, config.num_hidden_layers))
        else:
            layers = _layers_that_are(config, "mlp_layer_types", "sparse", "dense")
        return cls(
            count=count,
            size=size,
            shared_size=size * setting(config, "n_shared_experts", _Amount),
            routing=Routing(
                top_k=setting(config, "num_experts_per_tok", choosable),
                scoring="sigmoid",
                renormalize=bool(config.norm_topk_prob),
                groups=groups,
                top_groups=top_groups,
                scale=setting(config, "routed_scaling_factor", Positive),
            ),
            layers=layers,
        )

    def build(self, b: Builder, hidden: int) -> Module:
        top_k = self.routing.top_k
        bias = b.param("gate.e_score_correction_bias", self.count, dtype=torch.float32)
        return SparseMLP(
            b.collectives,
            Router(b / "gate", hidden, self.count, self.routing, float32=True, selection_bias=bias),
            FusedMoE(b / "experts", hidden, self.size, self.count, top_k, self.activation),
            MLP(b / "shared_experts", hidden, self.shared_size, self.activation, reduce=False)
            if self.shared_size
            else None,
        )


class DeepseekSpec(ModelSpec, frozen=True, kw_only=True):
    depth: int
    mtp_tensors: tuple[str, ...]
    attention: MLASpec
    mlp_size: int
    experts: DeepseekMoESpec
    norm_eps: float

    def mlp(self, b: Builder, is_sparse: bool) -> Module:
        if is_sparse:
            return self.experts.build(b, self.hidden_size)
        return MLP(b, self.hidden_size, self.mlp_size, self.experts.activation)


def _norm(spec: DeepseekSpec, b: Builder) -> RMSNorm:
    return RMSNorm(b, spec.hidden_size, spec.norm_eps)


_Stream = tuple[Tensor, Tensor | None, Tensor | None]
"""`x`, `residual`, and the positions that the latest indexer selected for each token."""


class _DeepseekLayer:
    def __init__(self, spec: DeepseekSpec, b: Builder, index: int, is_sparse: bool) -> None:
        hidden = spec.hidden_size
        self._input_norm = _norm(spec, b / "input_layernorm")
        self._attention = LatentAttention(b / "self_attn", hidden, spec.attention, index)
        self._mlp_norm = _norm(spec, b / "post_attention_layernorm")
        self._mlp = spec.mlp(b / "mlp", is_sparse)

    def __call__(
        self, x: Tensor, residual: Tensor | None, selected: Tensor | None, ctx: ForwardContext
    ) -> _Stream:
        x, residual = self._input_norm(x, residual, ctx)
        x, selected = self._attention.sharing_selection(x, selected, ctx)
        x, residual = self._mlp_norm(x, residual, ctx)
        return self._mlp(x, ctx), residual, selected

    def alone(self) -> Layer:
        """The layer as one that neither takes a selection nor passes its own on."""
        return DecoderLayer(self._input_norm, self._attention, self._mlp_norm, self._mlp)


class DeepseekModel(ResidualDecoder[Tensor | None]):
    """If layers share an indexer, its latest choice travels to the next stage beside x."""

    def __init__(self, b: Builder, spec: DeepseekSpec) -> None:
        def layer(b: Builder, index: int) -> _DeepseekLayer:
            return _DeepseekLayer(spec, b, index, is_sparse=index in spec.experts.layers)

        super().__init__(b, spec, spec.depth, layer, partial(_norm, spec))
        self._selection_columns = 0
        indexer = spec.attention.indexer
        if indexer is not None and len(indexer.layers) < spec.depth and b.parallel.pp_size > 1:
            self._selection_columns = indexer.top_k * torch.int32.itemsize // b.dtype.itemsize
            self.stream_size += self._selection_columns

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> _Stream:
        return embeddings, None, None

    def send(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        x, residual, selected = stream
        x = self.hidden_state(x, residual)
        if selected is None or not self._selection_columns:
            return x
        return torch.cat([x, selected.view(x.dtype)], 1)

    def receive(self, sent: Tensor, ctx: ForwardContext) -> _Stream:
        hidden = self.spec.hidden_size
        x = sent[:, :hidden].contiguous()
        if not self._selection_columns:
            return x, None, None
        selected = sent[:, hidden : hidden + self._selection_columns]
        return x, None, selected.clone(memory_format=torch.contiguous_format).view(torch.int32)


def build_mtp(b: Builder, spec: DeepseekSpec) -> Network:
    """The MTP module is stored after the last layer. As layer 0 does, it has its own indexer."""
    b = b / "layers" / spec.depth
    layer = _DeepseekLayer(spec, b, 0, is_sparse=True).alone()
    return MultiTokenPredictor(b, spec, MtpNames(), layer, partial(_norm, spec))


@dataclass(frozen=True, kw_only=True)
class Deepseek(Family[DeepseekSpec]):
    config_type: str | None = None
    """transformers' name for its language model's config, if that is not `model_type`."""
    indexer: Literal["halves", "interleaved"] | None = None
    """How RoPE pairs the indexer's values. None if the family has no indexer."""
    latent_norm_eps: float | None = 1e-6
    """The epsilon of the latents' norms, or None for `rms_norm_eps`.

    The code that DeepSeek and Moonshot publish fixes it. Z.ai's training code takes the config's,
    although transformers keeps 1e-6 for GLM too.
    """

    Spec: ClassVar[type[ModelSpec]] = DeepseekSpec

    def build(self, b: Builder, spec: DeepseekSpec) -> Network:
        return DeepseekModel(b, spec)

    def mtp(self, b: Builder, spec: DeepseekSpec) -> Network:
        return build_mtp(b, spec)

    def parse(self, settings: dict[str, Any]) -> Any:
        text = hf_config.text_settings(settings) if self.multimodal else settings
        model_type = self.config_type or self.model_type
        return hf_config.parse(text | {"model_type": model_type}, model_type)

    def unread(self, spec: DeepseekSpec) -> tuple[str, ...]:
        """A checkpoint may hold indexers for the layers that reuse another layer's selection."""
        indexer = spec.attention.indexer
        sharing = [n for n in range(spec.depth) if indexer and n not in indexer.layers]
        return (
            *self.ignored,
            *spec.mtp_tensors,
            *(f"layers.{n}.self_attn.indexer.*" for n in sharing),
        )

    def describe(self, config: Any) -> DeepseekSpec:
        activation(config, "hidden_act", "silu")
        if getattr(config, "mlp_bias", False):
            raise UnsupportedError("mlp_bias is true, and this family's MLPs have no biases")
        return DeepseekSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=msgspec.convert(config.rope_parameters, Rope).max_length(
                config.max_position_embeddings
            ),
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            depth=config.num_hidden_layers,
            mtp_tensors=mtp_tensors(config),
            attention=self._attention(config),
            mlp_size=config.intermediate_size,
            experts=DeepseekMoESpec.read(config),
            norm_eps=config.rms_norm_eps,
        )

    def _attention(self, config: Any) -> MLASpec:
        nope_dim = setting(config, "qk_nope_head_dim", Count)
        rope_dim = setting(config, "qk_rope_head_dim", _EvenSize)
        config.head_dim = rope_dim  # RoPE reads this, and GLM-5 states a whole head's size.
        return MLASpec(
            heads=config.num_attention_heads,
            query_rank=setting(config, "q_lora_rank", Count if self.indexer else Count | None),
            latent_dim=setting(config, "kv_lora_rank", _EvenSize),
            nope_dim=nope_dim,
            value_dim=setting(config, "v_head_dim", Count),
            norm_eps=self.latent_norm_eps or config.rms_norm_eps,
            rope=read_rope(config, config.rope_parameters, rope_dim, partial=False),
            scale=(nope_dim + rope_dim) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2,
            rope_interleaved=bool(self.indexer or config.rope_interleave),
            bias=config.attention_bias,
            indexer=self._indexer(config, rope_dim) if self.indexer else None,
        )

    def _indexer(self, config: Any, rope_dim: int) -> IndexerSpec:
        layers = frozenset(range(config.num_hidden_layers))
        if getattr(config, "indexer_types", None) is not None:
            layers = _layers_that_are(config, "indexer_types", "full", "shared")
        if 0 not in layers:
            raise UnsupportedError("indexer_types starts with a layer that has none to share")
        wider = Annotated[int, Meta(gt=rope_dim, le=256, multiple_of=2)]
        return IndexerSpec(
            heads=setting(config, "index_n_heads", Annotated[int, Meta(ge=1, le=256)]),
            head_dim=setting(config, "index_head_dim", wider),
            top_k=setting(config, "index_topk", Annotated[int, Meta(ge=1, le=16_384)]),
            rope_interleaved=self.indexer == "interleaved",
            layers=layers,
        )


def mtp_tensors(config: Any) -> tuple[str, ...]:
    """Patterns for the layers of multi-token prediction, which are stored after the others."""
    name = "num_nextn_predict_layers"
    depth = config.num_hidden_layers
    count = 0 if getattr(config, name, None) is None else setting(config, name, _Amount)
    return tuple(f"layers.{index}.*" for index in range(depth, depth + count))


class _Yarn(Struct):
    rope_type: str
    factor: Positive | None = None
    mscale_all_dim: float | None = None


def _yarn_gain(parameters: dict[str, Any]) -> float:
    """YaRN's `mscale`, which scales whole queries and keys, on top of RoPE's amplitude."""
    yarn = msgspec.convert(parameters, _Yarn)
    if yarn.rope_type == "default" or not yarn.mscale_all_dim:
        return 1.0
    return 1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor or 1, 1))


def _layers_that_are(config: Any, name: str, kind: str, other: str) -> frozenset[int]:
    kinds = setting(config, name, list[str])
    depth = config.num_hidden_layers
    if len(kinds) < depth or not {*kinds} <= {kind, other}:
        raise UnsupportedError(f"{name} must be {kind} or {other} for each of the {depth} layers")
    return frozenset(index for index in range(depth) if kinds[index] == kind)
