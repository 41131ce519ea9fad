"""GLM-5.3-Flash: hyper-connections around KDA or sparse latent attention, and DeepSeek's experts.

No layer has RoPE, since the KDA layers carry the order. The indexer scores pools of a few keys.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.hyper_connection import HyperConnectionSpec
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.gated_delta import KimiDeltaAttention
from aioinfer.layers.hyper_connection import HyperConnection, read_hyper_connections
from aioinfer.layers.mla import IndexerSpec, LatentAttention, MLASpec
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.recurrent import RecurrentSpec
from aioinfer.models import hf_config
from aioinfer.models.deepseek import DeepseekMoESpec, DeepseekSpec, build_mtp, mtp_tensors
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Positive, activation, dtype, per_layer, setting
from aioinfer.models.hyper_decoder import HyperDecoder, HyperLayer, HyperStream
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.qwen_vl import QwenVision
from aioinfer.models.vision import up_to
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS
from aioinfer.specs.mlp import Activation

_Kind = Literal["linear_attention", "indexed_attention", "deepseek_sparse_attention"]


class _Fixed(Struct):
    """Switches of the published config, which transformers takes to have these values."""

    mhc: Literal[True] = True
    mla_use_nope: Literal[True] = True
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True


class Glm5NextSpec(DeepseekSpec, frozen=True, kw_only=True):
    linear: RecurrentSpec
    linear_layers: frozenset[int]
    connections: HyperConnectionSpec


class Glm5NextModel(HyperDecoder):
    def __init__(self, b: Builder, spec: Glm5NextSpec) -> None:
        hidden = spec.hidden_size

        def layer(b: Builder, index: int) -> HyperLayer:
            attention: Module
            if index in spec.linear_layers:
                attention = KimiDeltaAttention(b / "self_attn", hidden, spec.linear)
            else:
                attention = LatentAttention(b / "self_attn", hidden, spec.attention, index)
            return HyperLayer(
                HyperConnection(b, "hc_attn", "input_layernorm", hidden, spec.connections),
                attention,
                HyperConnection(b, "hc_ffn", "post_attention_layernorm", hidden, spec.connections),
                spec.mlp(b / "mlp", is_sparse=index in spec.experts.layers),
            )

        super().__init__(b, spec, spec.depth, layer, spec.connections.streams)
        if b.parallel.is_last_stage:
            self._norm = RMSNorm(b / "norm", hidden, spec.norm_eps)

    def finish(self, stream: HyperStream, ctx: ForwardContext) -> Tensor:
        return self._norm(self.streams(stream).mean(1), None, ctx)[0]


class Glm5NextVision(QwenVision):
    """Patches are laid out as Qwen's, and an image's size is bounded in tokens."""

    PROCESSOR = "glm5_next", "Glm5NextImageProcessorPil"
    MROPE = False
    ALIASES: ClassVar = {}

    @property
    def mark(self) -> str:
        ends = self.config.image_start_token_id, self.config.image_end_token_id
        return self.image_token.join(map(self.token, ends))

    @property
    def settings(self) -> dict[str, Any]:
        kept = {name: kind for name, kind in super().settings.items() if "_edge" not in name}
        return kept | {
            "min_image_tokens": up_to(ENCODER_CACHE_TOKENS),
            "max_image_tokens": up_to(2**31),
        }


@dataclass(frozen=True, kw_only=True)
class Glm5Next(Family[Glm5NextSpec]):
    ignored: tuple[str, ...] = ("visual.*",)

    Spec: ClassVar[type[ModelSpec]] = Glm5NextSpec

    def build(self, b: Builder, spec: Glm5NextSpec) -> Network:
        return Glm5NextModel(b, spec)

    def mtp(self, b: Builder, spec: Glm5NextSpec) -> Network:
        """The MTP layer has sparse attention, and one plain residual."""
        return build_mtp(b, spec)

    def parse(self, settings: dict[str, Any]) -> Any:
        text = hf_config.text_settings(settings) if "text_config" in settings else settings
        # The published `head_dim` is 0, the size of a head's rotary part.
        stated = {name: value for name, value in text.items() if name != "head_dim"}
        return hf_config.parse(stated | {"model_type": "glm5_next_text"}, "glm5_next_text")

    def unread(self, spec: Glm5NextSpec) -> tuple[str, ...]:
        return self.ignored + spec.mtp_tensors

    def describe(self, config: Any) -> Glm5NextSpec:
        msgspec.convert(config, _Fixed, from_attributes=True)
        activation(config, "hidden_act", "silu")
        depth = config.num_hidden_layers
        kinds = per_layer(config, "layer_types", _Kind)
        linear_layers = frozenset(n for n in range(depth) if kinds[n] == "linear_attention")
        indexers = setting(config, "indexer_types", Annotated[list[str], Meta(min_length=depth)])
        if any(indexers[n] != "full" for n in range(depth) if n not in linear_layers):
            raise UnsupportedError("indexer_types must be full for each layer of sparse attention")
        clamped = Activation("clamped_silu", limit=setting(config, "swiglu_limit", Positive))
        return Glm5NextSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_length=config.max_position_embeddings,
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            depth=depth,
            mtp_tensors=mtp_tensors(config),
            attention=_sparse_attention(config),
            mlp_size=config.intermediate_size,
            experts=replace(DeepseekMoESpec.read(config), activation=clamped),
            norm_eps=config.rms_norm_eps,
            linear=_kda(config),
            linear_layers=linear_layers,
            connections=read_hyper_connections(config),
        )


def _kda(config: Any) -> RecurrentSpec:
    heads = setting(config, "linear_num_heads", Count)
    head_dim = setting(config, "linear_head_dim", Count)
    spec = RecurrentSpec(
        heads=heads,
        key_heads=heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv_width=setting(config, "linear_conv_kernel_dim", Count),
        norm_eps=config.rms_norm_eps,
        sigmoid_gate=True,
        min_log_decay=setting(config, "linear_lower_bound", Annotated[float, Meta(lt=0)]),
    )
    spec.check()
    return spec


def _sparse_attention(config: Any) -> MLASpec:
    nope_dim = setting(config, "qk_nope_head_dim", Count)
    pool = setting(config, "index_kpool", Annotated[int, Meta(ge=1, le=128)])
    budget = setting(config, "index_topk", Annotated[int, Meta(ge=pool, le=16_384)])
    index_size = Annotated[int, Meta(ge=2, le=256, multiple_of=2)]
    return MLASpec(
        heads=config.num_attention_heads,
        query_rank=setting(config, "q_lora_rank", Count),
        latent_dim=setting(
            config, "kv_lora_rank", Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
        ),
        nope_dim=nope_dim,
        value_dim=setting(config, "v_head_dim", Count),
        scale=nope_dim**-0.5,
        norm_eps=config.rms_norm_eps,
        bias=config.attention_bias,
        indexer=IndexerSpec(
            heads=setting(config, "index_n_heads", Annotated[int, Meta(ge=1, le=256)]),
            head_dim=setting(config, "index_head_dim", index_size),
            top_k=budget // pool,
            tokens_per_entry=pool,
            layers=frozenset(range(config.num_hidden_layers)),
        ),
    )
