"""Alibaba's GTE v1.5 and multilingual encoders: BERT with RoPE and a gated MLP."""

from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import Attention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS
from aioinfer.layers.rope import RopeSpec
from aioinfer.models.bert import Bert, BertSpec, Embeddings, Names
from aioinfer.models.encoder import Embed
from aioinfer.models.hf_config import Positive, parse, read_rope, require
from aioinfer.models.network import ModelSpec
from aioinfer.specs.parallel import Heads

_FIXED = {
    "position_embedding_type": "rope",
    "layer_norm_type": "layer_norm",
    "pack_qkv": True,
    "logn_attention_scale": False,
}
"""Switches of the checkpoints' own code, which transformers does not read."""


class GteSpec(BertSpec, frozen=True, kw_only=True):
    rope: RopeSpec


class _Scaling(Struct):
    type: str | None = None
    factor: Positive = 1.0
    mixed_b: None = None


class _OwnRope(Struct):
    """RoPE as the checkpoints' own code states it."""

    hidden_size: Count
    num_attention_heads: Count
    rope_theta: Positive = 10_000.0
    rope_scaling: _Scaling | None = None

    def parameters(self) -> dict[str, Any]:
        """NTK scaling multiplies theta, and divides all frequencies by a root of its factor."""
        scaling = self.rope_scaling or _Scaling("ntk")
        if scaling.type != "ntk":
            raise UnsupportedError(f"the RoPE type {scaling.type!r} is not 'ntk'")
        return {
            "rope_type": "linear",
            "rope_theta": self.rope_theta * scaling.factor,
            "factor": scaling.factor ** (2 * self.num_attention_heads / self.hidden_size),
        }


class GatedMLP:
    def __init__(self, b: Builder, spec: BertSpec) -> None:
        units = b.split(spec.mlp_size)
        self._up = ColumnParallelLinear(b, spec.hidden_size, *[("up_gate_proj", units)] * 2)
        self._down = RowParallelLinear(b, "down_proj", units, spec.hidden_size, bias=True)
        self._activate = PLAIN_ACTIVATIONS[spec.activation]

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        up, gate = self._up(x, ctx).chunk(2, 1)
        return self._down(self._activate(gate.contiguous()).mul_(up), ctx)


@dataclass(frozen=True, kw_only=True)
class Gte(Bert):
    ignored: tuple[str, ...] = ("pooler.*", "classifier.*", "lm_head.*")

    Spec: ClassVar[type[ModelSpec]] = GteSpec
    NAMES = Names(
        qkv=("attention.qkv_proj",) * 3,
        output="attention.o_proj",
        attention_norm="attn_ln",
        mlp_norm="mlp_ln",
    )

    def embeddings(self, spec: BertSpec, b: Builder) -> Embed:
        return Embeddings(b / "embeddings", spec, b / "embeddings.LayerNorm", positions=False)

    def attention(self, spec: BertSpec, b: Builder, heads: Heads) -> Module:
        assert isinstance(spec, GteSpec)
        attention = AttentionSpec(scale=spec.head_dim**-0.5, causal=False)
        return Attention(b, heads, spec.head_dim, attention, spec.rope)

    def mlp(self, spec: BertSpec, b: Builder) -> Module:
        return GatedMLP(b / "mlp", spec)

    def tensor_name(self, key: str) -> str:
        return super().tensor_name(key).removeprefix("new.").removeprefix("gte.")

    def parse(self, settings: dict[str, Any]) -> Any:
        require(settings, _FIXED)
        if "rope_parameters" not in settings and self.model_type == "new":
            rope = msgspec.convert(settings, _OwnRope).parameters()
            settings = settings | {"rope_parameters": rope, "rope_scaling": None}
        config = parse(settings, "gte")
        config.position_embedding_type = None
        config.type_vocab_size = config.type_vocab_size or None
        return config

    def describe(self, config: Any) -> GteSpec:
        spec = super().describe(config)
        rope = read_rope(config, config.rope_parameters, spec.head_dim, partial=False)
        return GteSpec(**asdict(spec), rope=rope)
