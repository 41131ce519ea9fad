"""gpt-oss: attention with sinks, and a window in every other layer; experts with biases."""

from dataclasses import dataclass
from typing import Any

import torch

from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router, SparseMLP
from aioinfer.models.hf_config import Positive, setting
from aioinfer.models.llama import Experts, Llama, LlamaSpec, Switch
from aioinfer.specs.mlp import Activation

_EXPERTS = Experts("num_local_experts", size="intermediate_size", renormalize=True)
_STORAGE = ExpertStorage(stacked=True, transposed=True, alternating_gate_up=True, bias=True)


@dataclass(frozen=True, kw_only=True)
class GptOss(Llama):
    attention_bias: Switch = "attention_bias"
    sliding_window: bool = True
    experts: Experts | None = _EXPERTS

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.kv_heads)
        sinks = b.param("sinks", heads.queries, dtype=torch.float32)
        return SelfAttention(
            QKVParallelLinear(b, hidden, heads, head_dim, spec.qkv_bias),
            Attention(b, heads, head_dim, spec.layers[index], spec.rope_of(index), sinks=sinks),
            RowParallelLinear(b, "o_proj", heads.queries.times(head_dim), hidden, spec.output_bias),
        )

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert spec.experts is not None
        b = b / "mlp"
        hidden = spec.hidden_size
        moe = spec.experts
        sizes = hidden, moe.size, moe.count, moe.routing.top_k
        return SparseMLP(
            b.collectives,
            Router(b / "router", hidden, moe.count, moe.routing, bias=True),
            FusedMoE(b / "experts", *sizes, spec.activation, _STORAGE),
        )

    def _activation(self, config: Any) -> Activation:
        """`hidden_act` says silu, and means nothing."""
        stated = [name for name in ("alpha", "limit") if hasattr(config, f"swiglu_{name}")]
        values = {name: setting(config, f"swiglu_{name}", Positive) for name in stated}
        return Activation("swiglu_oai", **values)
