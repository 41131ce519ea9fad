"""Gemma 2 and 3: Llama with more norms, soft caps, and a RoPE for each kind of layer."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.norm import Norm
from aioinfer.models.decoder import DecoderLayer, Layer
from aioinfer.models.hf_config import Positive, activation, parse, setting, text_settings
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.vision import Cut, Process, Vision
from aioinfer.specs.mlp import Activation

_LEFT_OUT = {"vocab_size": 262208, "num_attention_heads": 8}
"""Google's text_config omits the sizes that equal transformers' defaults."""


@dataclass(frozen=True, slots=True)
class Normed:
    """A module with a norm after it."""

    module: Module
    norm: Norm

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self.norm(self.module(x, ctx), None, ctx)[0]


class Gemma3Vision(Vision):
    MODULES = ("vision_tower", "multi_modal_projector")
    PROCESSOR = "gemma3", "Gemma3ImageProcessorPil"
    whole_images = True

    @property
    def placeholder(self) -> str:
        return self.token(self.config.boi_token_id)

    @property
    def largest(self) -> tuple[int, int]:
        tokens = self.config.mm_tokens_per_image
        vision_config = self.config.vision_config
        return tokens, (vision_config.image_size // vision_config.patch_size) ** 2 // tokens

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        tokens = self.config.mm_tokens_per_image
        end = self.token(self.config.eoi_token_id)
        [pixels] = process(do_pan_and_scan=False)["pixel_values"]
        text = f"\n\n{self.placeholder}{self.image_token * tokens}{end}\n\n"
        return text, [Cut({"pixel_values": pixels[None]}, 1, tokens)]


@dataclass(frozen=True, kw_only=True)
class Gemma(Llama):
    attention_bias: Switch = "attention_bias"
    sliding_window: bool = True
    rope_by_layer_type: bool = True
    soft_cap: str | None = None
    """The name of the setting that soft-caps attention's logits."""
    ignored: tuple[str, ...] = ("vision_tower.*", "multi_modal_projector.*")

    def layer(self, spec: LlamaSpec, b: Builder, index: int) -> Layer:
        def norm(place: str) -> Norm:
            return self.norm(spec, b / f"{place}_layernorm")

        return DecoderLayer(
            norm("input"),
            Normed(self.attention(spec, b / "self_attn", index), norm("post_attention")),
            norm("pre_feedforward"),
            Normed(self.mlp(spec, b, index), norm("post_feedforward")),
        )

    def tensor_name(self, key: str) -> str:
        return super().tensor_name(key).replace("vision_tower.vision_model.", "vision_tower.")

    def parse(self, settings: dict[str, Any]) -> Any:
        if self.multimodal:
            return parse(_LEFT_OUT | text_settings(settings), "gemma3_text")
        config = super().parse(settings)
        if settings.get("use_bidirectional_attention") and settings.get("sliding_window"):
            config.sliding_window = settings["sliding_window"] // 2  # versions round differently
        return config

    def describe(self, config: Any) -> LlamaSpec:
        spec = super().describe(config)
        scale = setting(config, "query_pre_attn_scalar", Positive) ** -0.5
        cap = setting(config, self.soft_cap, Positive | None) if self.soft_cap else None
        changes = {"scale": scale, "soft_cap": cap, "whole_images": self.multimodal}
        return replace(
            spec,
            layers=tuple(replace(layer, **changes) for layer in spec.layers),
            norm_offset=1.0,
            embedding_scale=spec.hidden_size**0.5,
            logit_cap=setting(config, "final_logit_softcapping", Positive | None),
            overflows_float16=True,
        )

    def _activation(self, config: Any) -> Activation:
        activation(config, "hidden_activation", "gelu_tanh")
        return Activation("gelu_tanh")
