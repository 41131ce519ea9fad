"""LFM2 and LFM3: a gated short convolution in most layers, and attention in the others.

LFM3 adds sliding windows, a gate on each attention head, and a norm after each block.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta
from msgspec.structs import asdict, replace

from aioinfer.config.fields import Count
from aioinfer.kernels.recurrence import MAX_CONV_WIDTH
from aioinfer.layers.attention import Attention, QKNorm, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import Module
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router, SparseMLP
from aioinfer.layers.norm import norm_weight
from aioinfer.layers.parameters import derive
from aioinfer.layers.short_conv import ShortConv
from aioinfer.models.decoder import DecoderLayer, DecoderModel, Layer
from aioinfer.models.gemma import Normed
from aioinfer.models.hf_config import Positive, parse, per_layer, setting, text_settings
from aioinfer.models.llama import Llama, LlamaSpec, MoESpec, Switch
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation

_MLP_NAMES = ("w1", "w3", "w2")


class LfmSpec(LlamaSpec, frozen=True, kw_only=True):
    conv_layers: frozenset[int]
    conv_width: int
    conv_bias: bool
    expert_bias: bool = False
    attention_gate: bool = False
    sandwich_norm: bool = False
    """Whether each block's output has a norm, as well as its input."""


class LfmModel(DecoderModel):
    NORM = "embedding_norm"  # Despite its name, this norm comes after the last layer.


@dataclass(frozen=True, kw_only=True)
class Lfm2(Llama):
    ignored: tuple[str, ...] = ("vision_tower.*", "multi_modal_projector.*")

    Spec: ClassVar[type[ModelSpec]] = LfmSpec

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        layer = partial(self.layer, spec)
        return LfmModel(b, spec, len(spec.layers), layer, partial(self.norm, spec))

    def layer(self, spec: LlamaSpec, b: Builder, index: int) -> Layer:
        assert isinstance(spec, LfmSpec)
        operator: Module
        if index in spec.conv_layers:
            operator = ShortConv(b / "conv", spec.hidden_size, spec.conv_width, spec.conv_bias)
        else:
            operator = self.attention(spec, b / "self_attn", index)
        mlp = self.mlp(spec, b, index)
        if spec.sandwich_norm:
            operator = Normed(operator, self.norm(spec, b / "post_operator_norm"))
            mlp = Normed(mlp, self.norm(spec, b / "post_ffn_norm"))
        return DecoderLayer(
            self.norm(spec, b / "operator_norm"), operator, self.norm(spec, b / "ffn_norm"), mlp
        )

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.kv_heads)
        norms = (norm_weight(b / f"{part}_layernorm", head_dim) for part in "qk")
        qk_norm = QKNorm(derive(lambda *weights: torch.stack(weights), *norms), spec.norm_eps)
        return SelfAttention(
            QKVParallelLinear(b, spec.hidden_size, heads, head_dim),
            Attention(b, heads, head_dim, spec.layers[index], spec.rope_of(index), qk_norm),
            RowParallelLinear(b, "out_proj", heads.queries.times(head_dim), spec.hidden_size),
        )

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert isinstance(spec, LfmSpec)
        b = b / "feed_forward"
        hidden = spec.hidden_size
        moe = spec.experts
        if moe is None or index not in moe.layers:
            return MLP(b, hidden, spec.mlp_size, spec.activation, names=_MLP_NAMES)
        bias = b.param("expert_bias", moe.count, dtype=torch.float32) if spec.expert_bias else None
        sizes = hidden, moe.size, moe.count, moe.routing.top_k
        return SparseMLP(
            b.collectives,
            Router(b / "gate", hidden, moe.count, moe.routing, selection_bias=bias),
            FusedMoE(b / "experts", *sizes, spec.activation, ExpertStorage(names=_MLP_NAMES)),
        )

    def tensor_name(self, key: str) -> str:
        return super().tensor_name(key).replace("vision_tower.vision_model.", "vision_tower.")

    def parse(self, settings: dict[str, Any]) -> Any:
        text = text_settings(settings) if self.multimodal else settings
        if "block_ff_dim" in text:
            text = text | {"intermediate_size": text["block_ff_dim"]}
        config = parse(text, self.model_type.removesuffix("_vl"))
        config.rms_norm_eps = setting(config, "norm_eps", Positive)
        return config

    def describe(self, config: Any) -> LfmSpec:
        spec = super().describe(config)
        experts = spec.experts and _with_routing(spec.experts, config)
        width = Annotated[int, Meta(ge=2, le=MAX_CONV_WIDTH)]
        return LfmSpec(
            **asdict(
                replace(spec, mlp_size=self._mlp_size(config), experts=experts, encoder=False)
            ),
            conv_layers=frozenset(n for n, kind in enumerate(config.layer_types) if kind == "conv"),
            conv_width=setting(config, "conv_L_cache", width),
            conv_bias=config.conv_bias,
            expert_bias=experts is not None and config.use_expert_bias,
        )

    def _mlp_size(self, config: Any) -> int:
        """LFM2's dense models state the size of an MLP with no gate, as the first Llama did."""
        size: int = config.intermediate_size
        if self.experts or not config.block_auto_adjust_ff_dim:
            return size
        size = 2 * size // 3
        if (factor := setting(config, "block_ffn_dim_multiplier", Positive | None)) is None:
            return size
        multiple: int = setting(config, "block_multiple_of", Count)
        return -(-int(factor * size) // multiple) * multiple

    def _activation(self, config: Any) -> Activation:
        return Activation("silu")

    def _windows(self, config: Any) -> list[int | None]:
        return [None for _ in per_layer(config, "layer_types", Literal["conv", "full_attention"])]


def _with_routing(experts: MoESpec, config: Any) -> MoESpec:
    scale = setting(config, "routed_scaling_factor", Positive)
    first = setting(config, "num_dense_layers", Annotated[int, Meta(ge=0)])
    return replace(
        experts,
        routing=replace(experts.routing, scoring="sigmoid", scale=scale),
        layers=frozenset(range(first, config.num_hidden_layers)),
    )


@dataclass(frozen=True, kw_only=True)
class Lfm3(Lfm2):
    attention_bias: Switch = "attention_bias"
    qk_norm: bool = True
    rope_by_layer_type: bool = True

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert isinstance(spec, LfmSpec)
        if spec.attention_gate:
            return self.gated_attention(spec, b, index, "gate_proj", torch.sigmoid_, per_head=True)
        return self.self_attention(spec, b, index, spec.hidden_size)

    def tensor_name(self, key: str) -> str:
        """The layers use Liquid's names, to which this method maps transformers' own."""
        name = super().tensor_name(key)
        if not name.startswith("vision_tower."):
            return name.replace("self_attn.g_proj", "self_attn.gate_proj")
        name = name.replace("patch_embed", "patchifier")
        return name.replace("q_norm", "q_layernorm").replace("k_norm", "k_layernorm")

    def describe(self, config: Any) -> LfmSpec:
        return replace(
            super().describe(config),
            attention_gate=config.use_attention_gate,
            sandwich_norm=config.use_sandwich_norm,
        )

    def _mlp_size(self, config: Any) -> int:
        return int(config.intermediate_size)

    def _windows(self, config: Any) -> list[int | None]:
        kinds = Literal["conv", "full_attention", "sliding_attention"]
        return [
            setting(config, "sliding_window", Count) if kind == "sliding_attention" else None
            for kind in per_layer(config, "layer_types", kinds)
        ]
