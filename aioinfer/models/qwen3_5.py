"""Qwen3-Next, and Qwen3.5 and later: Qwen3 with Gated DeltaNet in most layers, and gated attention
in the others.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention, QKNorm
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.gated_delta import GatedDeltaNet
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.pooled_indexer import PooledIndexer, PooledIndexerSpec
from aioinfer.layers.recurrent import RecurrentSpec
from aioinfer.models.decoder import DecoderLayer, Layer
from aioinfer.models.draft_head import MtpNames, MultiTokenPredictor
from aioinfer.models.hf_config import activation, parse, per_layer, setting, text_settings
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.qwen_vl import with_mrope

_MTP_NAMES = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


class Qwen3_5Spec(LlamaSpec, frozen=True, kw_only=True):
    linear: RecurrentSpec
    linear_layers: frozenset[int]


class GatedAttention:
    """`q_proj` gives each head its query, and then a gate for its output."""

    def __init__(
        self, b: Builder, spec: LlamaSpec, index: int, indexer: PooledIndexerSpec | None = None
    ) -> None:
        """With an `indexer`, attention is sparse."""
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.kv_heads)
        queries = heads.queries.times(head_dim)
        kv = heads.kv.times(head_dim)
        outputs = ("q_proj", queries.times(2)), ("k_proj", kv), ("v_proj", kv)
        qk_norm = QKNorm.read(b, head_dim, spec.norm_eps, spec.norm_offset)
        self._qkv_proj = ColumnParallelLinear(b, hidden, *outputs, bias=spec.qkv_bias)
        rope = spec.ropes[0]
        self._attn = Attention(
            b, heads, head_dim, spec.layers[index], rope, qk_norm, indexer=indexer
        )
        self._indexer = None
        if indexer is not None:
            self._indexer = PooledIndexer(
                b / "indexer", hidden, indexer, rope, spec.norm_eps, self._attn.shard
            )
        self._o_proj = RowParallelLinear(b, "o_proj", queries, hidden, spec.output_bias)
        self._head_dim = head_dim
        self._paired = 2 * len(heads.queries.own)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        heads = self._qkv_proj(x, ctx).unflatten(1, (-1, self._head_dim))
        paired = self._paired
        qkv = torch.cat([heads[:, :paired:2], heads[:, paired:]], 1)
        gates = heads[:, 1:paired:2].sigmoid().flatten(1)
        if self._indexer is None:
            output = self._attn(qkv, ctx)
        else:
            output = self._attn.attend_to(self._indexer(x, ctx), qkv, ctx)
        return self._o_proj(gates.mul_(output), ctx)


@dataclass(frozen=True, kw_only=True)
class Qwen3_5(Llama):
    attention_bias: Switch = "attention_bias"
    partial_rope: bool = True
    grouped_by_key_head: bool = False
    """Whether projections are stored as Qwen3-Next's `in_proj_qkvz` and `in_proj_ba`."""
    ignored: tuple[str, ...] = ("mtp.*", "visual.*")

    Spec: ClassVar[type[ModelSpec]] = Qwen3_5Spec
    ATTENTION_LAYER: ClassVar[str] = "full_attention"
    """The name in `layer_types` of the layers that are not Gated DeltaNet."""

    def layer(self, spec: LlamaSpec, b: Builder, index: int) -> Layer:
        assert isinstance(spec, Qwen3_5Spec)
        mixer: Module
        if index in spec.linear_layers:
            mixer = GatedDeltaNet(
                b / "linear_attn", spec.hidden_size, spec.linear, self.grouped_by_key_head
            )
        else:
            mixer = GatedAttention(b / "self_attn", spec, index)
        return DecoderLayer(
            self.norm(spec, b / "input_layernorm"),
            mixer,
            self.norm(spec, b / "post_attention_layernorm"),
            self.mlp(spec, b, index),
        )

    def mtp(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, Qwen3_5Spec)
        attending = replace(spec, linear_layers=frozenset())
        layer = self.layer(attending, b / "mtp.layers.0", len(spec.layers) - 1)
        return MultiTokenPredictor(b / "mtp", spec, _MTP_NAMES, layer, partial(self.norm, spec))

    def parse(self, settings: dict[str, Any]) -> Any:
        text = text_settings(settings) if self.multimodal else settings
        if (
            self.experts and not self.experts.has_dense_layers
        ):  # no layer is dense, so none is stated
            text = text | {"intermediate_size": 1}
        return parse(text, f"{self.model_type}_text" if self.multimodal else self.model_type)

    def describe(self, config: Any) -> Qwen3_5Spec:
        # transformers would ignore this setting, and compute another model.
        if not getattr(config, "attn_output_gate", True):
            raise UnsupportedError("attn_output_gate is off, and only gated attention is served")
        depth = config.num_hidden_layers
        kinds = per_layer(config, "layer_types", str)
        if unknown := {*kinds} - {"linear_attention", self.ATTENTION_LAYER}:
            raise UnsupportedError(f"layer_types has {min(unknown)!r}, which is not served")
        linear = RecurrentSpec(
            heads=setting(config, "linear_num_value_heads", Count),
            key_heads=setting(config, "linear_num_key_heads", Count),
            key_dim=setting(config, "linear_key_head_dim", Count),
            value_dim=setting(config, "linear_value_head_dim", Count),
            conv_width=setting(config, "linear_conv_kernel_dim", Count),
            norm_eps=config.rms_norm_eps,
            sigmoid_gate=self._has_sigmoid_gate(config),
        )
        linear.check()
        spec = replace(super().describe(config), norm_offset=1.0, encoder=False)
        return Qwen3_5Spec(
            **asdict(
                with_mrope(spec, config, [11, 11, 10], mrope_interleaved=True)
                if self.vision
                else spec
            ),
            linear=linear,
            linear_layers=frozenset(n for n in range(depth) if kinds[n] == "linear_attention"),
        )

    def _has_sigmoid_gate(self, config: Any) -> bool:
        """transformers computes a SiLU for Qwen3.5 whatever is stated, so no other is accepted."""
        if getattr(config, "output_gate_type", None) is not None:
            activation(config, "output_gate_type", "silu")
        return False

    def _windows(self, config: Any) -> list[int | None]:
        return [None for _ in range(config.num_hidden_layers)]
