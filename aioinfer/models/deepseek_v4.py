"""DeepSeek V4: compressed attention, hyper-connections, and experts that a token's id may choose.

Layers use the publisher's tensor names, and transformers' names are mapped to those.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from msgspec.structs import replace
from torch import Tensor

from aioinfer.checkpoint.tensors import without_prefix
from aioinfer.config.fields import Count
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.kernels.hyper_connection import HyperConnectionSpec
from aioinfer.layers.builder import Builder
from aioinfer.layers.compressed_attention import (
    CompressedAttention,
    CompressedAttentionSpec,
    EntryIndexerSpec,
)
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.hyper_connection import HyperConnection, read_hyper_connections
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.mlp import MLP
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router, SparseMLP
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.parameters import derive
from aioinfer.models import hf_config
from aioinfer.models.draft_head import DraftHead
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Layers, Positive, Rope, activation, dtype, read_rope, setting
from aioinfer.models.hyper_decoder import HyperDecoder, HyperLayer, HyperStream
from aioinfer.models.network import ModelSpec, Network
from aioinfer.specs.mlp import Activation, Routing, Scoring

_MLP_NAMES = ("w1", "w3", "w2")
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        # The publisher's names that the shared layers and the formats spell differently.
        r"^embed\.": "embed_tokens.",
        r"^head(?=\.|$)": "lm_head",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        # transformers' names, which adapters and trainers use.
        r"\.self_attn\b": ".attn",
        r"\.mlp\b": ".ffn",
        r"\.input_layernorm\b": ".attn_norm",
        r"\.post_attention_layernorm\b": ".ffn_norm",
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"^hc_head\.hc_": "hc_head_",
        r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)": r".indexer.\1",
        r"\.compressor\.indexer\b": ".indexer.compressor",
        r"\.compressor\.kv_norm\b": ".compressor.norm",
        r"\.compressor\.gate_proj\b": ".compressor.wgate",
        r"\.attn\.norm\b": ".attn.kv_norm",  # as `save_pretrained` writes it
        r"\.([qo]_[ab]|kv)_proj\b": r".w\1",
        r"\.q_a_norm\b": ".q_norm",
        r"\.sinks$": ".attn_sink",
        r"\.position_bias$": ".ape",
        r"\.gate_proj\b": ".w1",
        r"\.up_proj\b": ".w3",
        r"(\.shared_experts|\d)\.down_proj\b": r"\1.w2",
    }.items()
]
_SCALE = re.compile(r"(?<!_hc)\.(weight_scale_inv|scale)$")  # a hyper-connection has a scale too
_PUBLISHED_EXPERT = re.compile(r"\.ffn\.experts\.\d+\.w\d\.")


class _Sizes(Struct):
    """Settings that are checked before transformers computes with them, or ignores them."""

    vocab_size: Count
    hidden_size: Count
    moe_intermediate_size: Count
    num_hidden_layers: Layers
    num_attention_heads: Count
    head_dim: Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
    q_lora_rank: Count
    o_groups: Count
    o_lora_rank: Count
    sliding_window: Annotated[int, Meta(ge=1, le=16_384)]
    max_position_embeddings: Count | None = None
    rms_norm_eps: Positive | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"


class DeepseekV4Spec(ModelSpec, frozen=True, kw_only=True):
    attention: dict[str, CompressedAttentionSpec]
    """By transformers' name for the kind of layer."""
    layer_types: tuple[str, ...]
    hash_layers: frozenset[int]
    experts: int
    expert_size: int
    routing: Routing
    activation: Activation
    hyper_connections: HyperConnectionSpec


def _layer(b: Builder, spec: DeepseekV4Spec, kind: str, is_hashed: bool) -> HyperLayer:
    hidden = spec.hidden_size
    return HyperLayer(
        HyperConnection(b, "hc_attn", "attn_norm", hidden, spec.hyper_connections),
        CompressedAttention(b / "attn", hidden, spec.attention[kind]),
        HyperConnection(b, "hc_ffn", "ffn_norm", hidden, spec.hyper_connections),
        _experts(b / "ffn", spec, is_hashed),
    )


def _experts(b: Builder, spec: DeepseekV4Spec, is_hashed: bool) -> Module:
    hidden = spec.hidden_size
    count = spec.experts
    size = spec.expert_size
    bias = table = None
    if is_hashed:
        table = _hash_table(b / "gate", spec)
    else:
        bias = b.param("gate.e_score_correction_bias", count, dtype=torch.float32)
    storage = ExpertStorage(names=_MLP_NAMES)
    return SparseMLP(
        b.collectives,
        Router(
            b / "gate", hidden, count, spec.routing,
            float32=True, selection_bias=bias, hash_table=table,
        ),
        FusedMoE(b / "experts", hidden, size, count, spec.routing.top_k, spec.activation, storage),
        MLP(b / "shared_experts", hidden, size, spec.activation, names=_MLP_NAMES, reduce=False),
    )  # fmt: skip


def _hash_table(b: Builder, spec: DeepseekV4Spec) -> Tensor:
    def checked(table: Tensor) -> Tensor:
        if not table.is_meta and not 0 <= table.min() <= table.max() < spec.experts:
            raise ConfigError(
                f"{b.name('tid2eid')} names experts that are not among config.json's "
                f"{spec.experts}. Use the config.json that the weights were saved with."
            )
        return table.int()

    stored = b.integers("tid2eid", spec.vocab_size, spec.routing.top_k)
    return b.hold(derive(checked, stored, may_refuse=True))


def _head(b: Builder, spec: DeepseekV4Spec) -> HyperConnection:
    return HyperConnection(
        b, "hc_head", "norm", spec.hidden_size, spec.hyper_connections, is_head=True
    )


class DeepseekV4Model(HyperDecoder):
    """With MTP, the output is the final hidden state and then the streams that it came from."""

    def __init__(self, b: Builder, spec: DeepseekV4Spec) -> None:
        def layer(b: Builder, index: int) -> HyperLayer:
            return _layer(b, spec, spec.layer_types[index], index in spec.hash_layers)

        super().__init__(b, spec, len(spec.layer_types), layer, spec.hyper_connections.streams)
        self._hc_head = _head(b, spec) if b.parallel.is_last_stage else None
        self._keeps_streams = spec.drafter is not None and spec.drafter.method == "mtp"
        if self._keeps_streams:
            self.output_size += self.stream_size

    def finish(self, stream: HyperStream, ctx: ForwardContext) -> Tensor:
        assert self._hc_head is not None
        hidden, streams = self._hc_head(*stream, ctx)
        return torch.cat([hidden, streams.values.flatten(1)], 1) if self._keeps_streams else hidden


class _MultiTokenPredictor(DraftHead):
    """Continues each of the target's residual streams. The output has the form of the target's."""

    def __init__(self, b: Builder, spec: DeepseekV4Spec) -> None:
        super().__init__(b, spec)
        hidden = spec.hidden_size
        eps = spec.hyper_connections.norm_eps
        self.output_size += spec.hyper_connections.streams * hidden
        self._enorm = RMSNorm(b / "enorm", hidden, eps)
        self._hnorm = RMSNorm(b / "hnorm", hidden, eps)
        self._e_proj = ColumnParallelLinear(b, hidden, ("e_proj", hidden))
        self._h_proj = ColumnParallelLinear(b, hidden, ("h_proj", hidden))
        self._layer = _layer(b, spec, "sliding_attention", is_hashed=False)
        self._hc_head = _head(b, spec)

    def features(self, stream: Tensor, ctx: ForwardContext) -> Tensor:
        return stream[:, : self.output_size]

    def extend(self, hidden: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        tokens, size = embeddings.shape
        streams = hidden[:, size:].reshape(-1, size)
        x = self._h_proj(self._hnorm(streams, None, ctx)[0], ctx).view(tokens, -1, size)
        x += self._e_proj(self._enorm(embeddings, None, ctx)[0], ctx)[:, None]
        hidden, after = self._hc_head(*self._layer(x.flatten(1), None, ctx), ctx)
        return torch.cat([hidden, after.values.flatten(1)], 1)


@dataclass(frozen=True)
class DeepseekV4(Family[DeepseekV4Spec]):
    Spec: ClassVar[type[ModelSpec]] = DeepseekV4Spec

    def build(self, b: Builder, spec: DeepseekV4Spec) -> Network:
        return DeepseekV4Model(b, spec)

    def mtp(self, b: Builder, spec: DeepseekV4Spec) -> Network:
        return _MultiTokenPredictor(b / "mtp.0", spec)

    def tensor_name(self, key: str) -> str:
        name = _SCALE.sub(".weight_scale", without_prefix(key))
        if _PUBLISHED_EXPERT.search(name):  # nearly all of 69,000 names, which need no more
            return name
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        return name

    def parse(self, settings: dict[str, Any]) -> Any:
        return hf_config.parse(settings, self.model_type, _Sizes)

    def describe(self, config: Any) -> DeepseekV4Spec:
        activation(config, "hidden_act", "silu")
        if config.attention_bias or config.mlp_bias:
            raise UnsupportedError("attention_bias or mlp_bias is true, and this family has none")
        if not config.norm_topk_prob:
            raise UnsupportedError("norm_topk_prob is false, and this family always normalises")
        experts = setting(config, "n_routed_experts", Annotated[int, Meta(ge=1, le=1024)])
        choosable = Annotated[int, Meta(ge=1, le=experts)]
        long_rope = msgspec.convert(config.rope_parameters["compress"], Rope)
        return DeepseekV4Spec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=long_rope.max_length(config.max_position_embeddings),
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            attention=_attention_by_kind(config),
            layer_types=tuple(config.layer_types),
            hash_layers=frozenset(
                index for index, kind in enumerate(config.mlp_layer_types) if kind == "hash_moe"
            ),
            experts=experts,
            expert_size=config.moe_intermediate_size,
            routing=Routing(
                top_k=setting(config, "num_experts_per_tok", choosable),
                scoring=setting(config, "scoring_func", Scoring),
                scale=setting(config, "routed_scaling_factor", Positive),
            ),
            activation=Activation("clamped_silu", limit=setting(config, "swiglu_limit", Positive)),
            hyper_connections=read_hyper_connections(config),
        )


class _Rates(Struct):
    compressed_sparse_attention: Annotated[int, Meta(ge=2, le=256)]
    heavily_compressed_attention: Annotated[int, Meta(ge=2, le=256)]


def _attention_by_kind(config: Any) -> dict[str, CompressedAttentionSpec]:
    """The layers that have compressed entries use a slower RoPE, for their window too."""
    heads = config.num_attention_heads
    if heads % config.o_groups:
        raise UnsupportedError(
            f"o_groups ({config.o_groups}) must divide num_attention_heads ({heads})"
        )
    short_rope, long_rope = (
        read_rope(config, config.rope_parameters[name], config.head_dim, partial=True)
        for name in ("main", "compress")
    )
    windowed = CompressedAttentionSpec(
        heads=heads,
        head_dim=config.head_dim,
        query_rank=config.q_lora_rank,
        output_groups=config.o_groups,
        output_rank=config.o_lora_rank,
        window=config.sliding_window,
        rope=short_rope,
        norm_eps=config.rms_norm_eps,
    )
    rates = setting(config, "compress_rates", _Rates)
    has_room_for_rope = Annotated[int, Meta(ge=windowed.rope_dim, le=256, multiple_of=2)]
    indexer = EntryIndexerSpec(
        heads=setting(config, "index_n_heads", Annotated[int, Meta(ge=1, le=256)]),
        head_dim=setting(config, "index_head_dim", has_room_for_rope),
        top_k=setting(config, "index_topk", Annotated[int, Meta(ge=1, le=16_384)]),
    )
    compressed = replace(windowed, rope=long_rope)
    return {
        "sliding_attention": windowed,
        "compressed_sparse_attention": replace(
            compressed, tokens_per_entry=rates.compressed_sparse_attention, indexer=indexer
        ),
        "heavily_compressed_attention": replace(
            compressed, tokens_per_entry=rates.heavily_compressed_attention
        ),
    }
