"""Laguna: gated attention whose layers differ in their number of heads, and sigmoid routing."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from msgspec.structs import asdict, replace

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import FusedMoE, Router, SparseMLP
from aioinfer.models.hf_config import Positive, per_layer, setting
from aioinfer.models.llama import Experts, Llama, LlamaSpec, Switch
from aioinfer.models.network import ModelSpec

_EXPERTS = Experts(renormalize=True, shared_size="shared_expert_intermediate_size")


class LagunaSpec(LlamaSpec, frozen=True, kw_only=True):
    heads_per_layer: tuple[int, ...]
    gate_per_head: bool


@dataclass(frozen=True, kw_only=True)
class Laguna(Llama):
    attention_bias: Switch = "attention_bias"
    qk_norm: bool = True
    sliding_window: bool = True
    partial_rope: bool = True
    rope_by_layer_type: bool = True
    experts: Experts | None = _EXPERTS

    Spec: ClassVar[type[ModelSpec]] = LagunaSpec

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert isinstance(spec, LagunaSpec)
        own = replace(spec, heads=spec.heads_per_layer[index])
        return self.gated_attention(own, b, index, "g_proj", F.softplus, spec.gate_per_head)

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        moe = spec.experts
        if moe is None or index not in moe.layers:
            return super().mlp(spec, b, index)
        b = b / "mlp"
        hidden = spec.hidden_size
        bias = b.param("experts.e_score_correction_bias", moe.count, dtype=torch.float32)
        sizes = hidden, moe.size, moe.count, moe.routing.top_k
        return SparseMLP(
            b.collectives,
            Router(b / "gate", hidden, moe.count, moe.routing, selection_bias=bias),
            FusedMoE(b / "experts", *sizes, spec.activation),
            MLP(b / "shared_expert", hidden, moe.shared_size, spec.activation, reduce=False),
        )

    def tensor_name(self, key: str) -> str:
        """The layers use poolside's names. transformers has two others of its own."""
        name = super().tensor_name(key).replace("mlp.shared_experts.", "mlp.shared_expert.")
        return name.replace("mlp.gate.e_score", "mlp.experts.e_score")

    def describe(self, config: Any) -> LagunaSpec:
        if setting(config, "moe_router_logit_softcapping", float) > 0:
            raise UnsupportedError("moe_router_logit_softcapping is set, and only 0 is served")
        spec = super().describe(config)
        heads = per_layer(config, "num_attention_heads_per_layer", Count)
        if any(each % spec.kv_heads for each in heads):
            raise UnsupportedError(
                "num_attention_heads_per_layer must be multiples of num_key_value_heads "
                f"({spec.kv_heads})"
            )
        assert spec.experts is not None
        scale = setting(config, "moe_routed_scaling_factor", Positive)
        kinds = per_layer(config, "mlp_layer_types", Literal["dense", "sparse"])
        experts = replace(
            spec.experts,
            routing=replace(spec.experts.routing, scoring="sigmoid", scale=scale),
            layers=frozenset(index for index, kind in enumerate(kinds) if kind == "sparse"),
        )
        return LagunaSpec(
            **asdict(replace(spec, experts=experts)),
            heads_per_layer=tuple(heads),
            gate_per_head=config.gating in (True, "per-head"),
        )
