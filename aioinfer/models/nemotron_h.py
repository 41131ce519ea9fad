"""Nemotron-H and Nemotron 3. A layer is one norm and one mixer: Mamba-2, attention, an MLP or
experts. Attention has no positions, and MLPs have no gate."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from aioinfer.layers.mamba import Mamba2Mixer
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router
from aioinfer.layers.norm import Norm, RMSNorm
from aioinfer.layers.recurrent import RecurrentSpec
from aioinfer.models.decoder import DecoderModel, Layer
from aioinfer.models.draft_head import MtpNames, MultiTokenPredictor
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Positive, activation, dtype, parse, setting
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation, Routing
from aioinfer.specs.parallel import Split

_RELU2 = Activation("relu2")
_NAMES = ("up_proj", "down_proj")
_NO_LIMIT = (0.0, math.inf)
INFINITY = {"__float__": "Infinity"}


class _Sizes(Struct):
    vocab_size: Count
    hidden_size: Count
    num_attention_heads: Count
    mamba_num_heads: Count
    hybrid_override_pattern: Annotated[str, Meta(pattern=r"^[M*E-]{1,4096}$")] | None = None
    time_step_limit: tuple[object, ...] = _NO_LIMIT


class ExpertsSpec(Struct, frozen=True, kw_only=True):
    count: int
    size: int
    shared_size: int
    latent_size: int | None
    """The size of the smaller space that the routed experts work in, if there is one."""
    routing: Routing


class NemotronHSpec(ModelSpec, frozen=True, kw_only=True):
    pattern: str
    """A letter for each layer: M for Mamba, * for attention, - for an MLP and E for experts."""
    norm_eps: float
    heads: int
    kv_heads: int
    head_dim: int
    mamba: RecurrentSpec
    mamba_bias: bool
    conv_bias: bool
    mlp_size: int
    mlp_bias: bool
    experts: ExpertsSpec | None
    mtp_pattern: str = ""
    """The letters of the MTP module's layers."""


@dataclass(frozen=True, slots=True)
class Block:
    norm: Norm
    mixer: Module

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.norm(x, residual, ctx)
        return self.mixer(x, ctx), residual


class MoE:
    def __init__(self, b: Builder, spec: NemotronHSpec, moe: ExpertsSpec) -> None:
        hidden = spec.hidden_size
        bias = spec.mlp_bias
        routing = moe.routing
        correction = b.param("gate.e_score_correction_bias", moe.count, dtype=torch.float32)
        self._router = Router(
            b / "gate", hidden, moe.count, routing, float32=True, selection_bias=correction
        )
        width = moe.latent_size or hidden
        storage = ExpertStorage(names=_NAMES)
        self._experts = FusedMoE(
            b / "experts", width, moe.size, moe.count, routing.top_k, _RELU2, storage
        )
        self._shared = MLP(
            b / "shared_experts", hidden, moe.shared_size, _RELU2, bias, _NAMES, reduce=False
        )
        self._collectives = b.collectives
        self._latent: tuple[Module, Module] | None = None
        if moe.latent_size:  # Each rank projects its own part of the sum back.
            self._latent = (
                ColumnParallelLinear(b, hidden, ("fc1_latent_proj", width), bias=bias),
                RowParallelLinear(
                    b, "fc2_latent_proj", Split.whole(width), hidden, bias, reduce=False
                ),
            )

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        ids, weights = self._router(x, ctx)
        if self._latent is None:
            y = self._experts(x, ids, weights, ctx)
        else:
            down, up = self._latent
            y = up(self._experts(down(x, ctx), ids, weights, ctx), ctx)
        return self._collectives.all_reduce(y.add_(self._shared(x, ctx)))


class NemotronHModel(DecoderModel):
    EMBEDDING = "embeddings"
    NORM = "norm_f"


@dataclass(frozen=True, kw_only=True)
class NemotronH(Family[NemotronHSpec]):
    ignored: tuple[str, ...] = ("mtp.*",)

    Spec: ClassVar[type[ModelSpec]] = NemotronHSpec
    EMBEDDING: ClassVar[str] = "embeddings.weight"

    def build(self, b: Builder, spec: NemotronHSpec) -> Network:
        norm = partial(RMSNorm, size=spec.hidden_size, eps=spec.norm_eps)

        def layer(b: Builder, index: int) -> Layer:
            return Block(norm(b / "norm"), self.mixer(spec, b / "mixer", spec.pattern[index]))

        return NemotronHModel(b, spec, len(spec.pattern), layer, norm)

    def mtp(self, b: Builder, spec: NemotronHSpec) -> Network:
        if not spec.mtp_pattern:
            raise UnsupportedError("config.json describes no MTP module")
        b = b / "mtp.layers"
        norm = partial(RMSNorm, size=spec.hidden_size, eps=spec.norm_eps)
        blocks = [
            Block(norm(b / index / "norm"), self.mixer(spec, b / index / "mixer", letter))
            for index, letter in enumerate(spec.mtp_pattern)
        ]

        def layers(
            x: Tensor, residual: Tensor | None, ctx: ForwardContext
        ) -> tuple[Tensor, Tensor]:
            for block in blocks:
                x, residual = block(x, residual, ctx)
            assert residual is not None
            return x, residual

        names = MtpNames("0.enorm", "0.hnorm", "0.eh_proj", f"{len(blocks) - 1}.final_layernorm")
        return MultiTokenPredictor(b, spec, names, layers, norm)

    def mixer(self, spec: NemotronHSpec, b: Builder, letter: str) -> Module:
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        if letter == "M":
            return Mamba2Mixer(b, hidden, spec.mamba, spec.mamba_bias, spec.conv_bias)
        if letter == "*":
            heads = b.split_heads(spec.heads, spec.kv_heads)
            return SelfAttention(
                QKVParallelLinear(b, hidden, heads, head_dim),
                Attention(b, heads, head_dim, AttentionSpec(scale=head_dim**-0.5, rope=None)),
                RowParallelLinear(b, "o_proj", heads.queries.times(head_dim), hidden),
            )
        if letter == "E" and spec.experts:
            return MoE(b, spec, spec.experts)
        return MLP(b, hidden, spec.mlp_size, _RELU2, spec.mlp_bias, _NAMES)

    def parse(self, settings: dict[str, Any]) -> Any:
        limit = msgspec.convert(settings, _Sizes).time_step_limit
        limit = tuple(math.inf if each == INFINITY else each for each in limit)
        return parse(settings | {"time_step_limit": limit}, self.model_type, _Sizes)

    def describe(self, config: Any) -> NemotronHSpec:
        activation(config, "mamba_hidden_act", "silu")
        activation(config, "mlp_hidden_act", "relu2")
        if (limit := tuple(config.time_step_limit)) != _NO_LIMIT:
            raise UnsupportedError(f"time_step_limit is {limit}, and only (0, inf) is served")
        heads = config.num_attention_heads
        kv_heads = setting(config, "num_key_value_heads", Count)
        if heads % kv_heads:
            raise UnsupportedError(
                f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads "
                f"({kv_heads})"
            )
        mamba = RecurrentSpec(
            heads=config.mamba_num_heads,
            key_heads=setting(config, "n_groups", Count),
            key_dim=setting(config, "ssm_state_size", Count),
            value_dim=setting(config, "mamba_head_dim", Count),
            conv_width=setting(config, "conv_kernel", Count),
            norm_eps=setting(config, "layer_norm_epsilon", Positive),
        )
        mamba.check()
        pattern = setting(config, "hybrid_override_pattern", Annotated[str, Meta(min_length=1)])
        mtp_pattern = config.mtp_hybrid_override_pattern if config.num_nextn_predict_layers else ""
        return NemotronHSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=setting(
                config, "max_position_embeddings", Annotated[int, Meta(ge=2, le=2**30)]
            ),
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            pattern=pattern,
            norm_eps=mamba.norm_eps,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=setting(
                config, "head_dim", Annotated[int, Meta(ge=2, le=4096, multiple_of=2)]
            ),
            mamba=mamba,
            mamba_bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            mlp_size=setting(config, "intermediate_size", Count),
            mlp_bias=config.mlp_bias,
            experts=_experts(config) if "E" in pattern + mtp_pattern else None,
            mtp_pattern=mtp_pattern,
        )


def _experts(config: Any) -> ExpertsSpec:
    count = setting(config, "n_routed_experts", Annotated[int, Meta(ge=1, le=1024)])
    return ExpertsSpec(
        count=count,
        size=setting(config, "moe_intermediate_size", Count),
        shared_size=setting(config, "moe_shared_expert_intermediate_size", Count),
        latent_size=setting(config, "moe_latent_size", Count | None),
        routing=Routing(
            top_k=setting(config, "num_experts_per_tok", Annotated[int, Meta(ge=1, le=count)]),
            scoring="sigmoid",
            renormalize=config.norm_topk_prob,
            groups=setting(config, "n_group", Count),
            top_groups=setting(config, "topk_group", Count),
            scale=setting(config, "routed_scaling_factor", Positive),
        ),
    )
