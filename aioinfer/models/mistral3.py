"""Mistral 3, with Ministral and Devstral: Llama whose queries grow past the trained length."""

from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import asdict
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.layers.attention import SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.models.hf_config import parse, text_settings
from aioinfer.models.llama import Llama, LlamaSpec
from aioinfer.models.network import ModelSpec
from aioinfer.models.vision import Cut, Process, Vision, up_to

_TEXT_MODELS = ("mistral", "ministral3")


class Temperature(Struct, frozen=True):
    """Llama 4's scaling: a query is multiplied by 1 + beta * log(1 + position // length)."""

    beta: float = msgspec.field(default=0.0, name="llama_4_scaling_beta")
    length: Count = msgspec.field(default=1, name="original_max_position_embeddings")


class Mistral3Spec(LlamaSpec, frozen=True, kw_only=True):
    temperature: Temperature


@dataclass(frozen=True, slots=True)
class ScaledQueries:
    """Scales the queries by their position. That can come before RoPE, which only rotates them."""

    qkv_proj: Module
    queries: int
    temperature: Temperature

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        temperature = self.temperature

        def scale() -> Tensor:
            lengths = ctx.batches[0].positions[:, None] // temperature.length
            return 1 + temperature.beta * torch.log1p(lengths)

        qkv = self.qkv_proj(x, ctx)
        qkv[:, : self.queries].mul_(ctx.once(ScaledQueries, scale))
        return qkv


class PixtralVision(Vision):
    MODULES = ("vision_tower", "multi_modal_projector")
    PROCESSOR = "pixtral", "PixtralImageProcessorPil"

    @property
    def _pixels_per_token(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    @property
    def _side(self) -> int:
        """The most tokens in a row or a column that the vision encoder has positions for."""
        return int(self.config.vision_config.image_size // self._pixels_per_token)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"size.longest_edge": up_to(self._side * self._pixels_per_token)}

    @property
    def largest(self) -> tuple[int, int]:
        return self._side**2, self.config.spatial_merge_size**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        [pixels] = process(patch_size=self._pixels_per_token, do_pad=False)["pixel_values"]
        rows, columns = (side // self._pixels_per_token for side in pixels.shape[1:])
        text = "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]"
        inputs = {"pixel_values": pixels[None], "image_sizes": [pixels.shape[1:]]}
        return text, [Cut(inputs, rows, columns)]


@dataclass(frozen=True, kw_only=True)
class Mistral3(Llama):
    sliding_window: bool = True
    ignored: tuple[str, ...] = ("vision_tower.*", "multi_modal_projector.*")

    Spec: ClassVar[type[ModelSpec]] = Mistral3Spec

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        plain = super().attention(spec, b, index)
        assert isinstance(spec, Mistral3Spec) and isinstance(plain, SelfAttention)
        if not spec.temperature.beta or b.max_length <= spec.temperature.length:
            return plain
        queries = len(b.split_heads(spec.heads, spec.kv_heads).queries.own) * spec.head_dim
        scaled = ScaledQueries(plain.qkv_proj, queries, spec.temperature)
        return SelfAttention(scaled, plain.attn, plain.o_proj)

    def parse(self, settings: dict[str, Any]) -> Any:
        if not self.multimodal:
            return super().parse(settings)
        text = text_settings(settings)
        if (model_type := text.get("model_type", "mistral")) not in _TEXT_MODELS:
            raise UnsupportedError(
                f"its language model is {model_type!r}, and not {' or '.join(_TEXT_MODELS)}"
            )
        return parse(text, model_type)

    def describe(self, config: Any) -> Mistral3Spec:
        spec = super().describe(config)
        stated = config.rope_parameters if config.model_type == "ministral3" else {}
        return Mistral3Spec(**asdict(spec), temperature=msgspec.convert(stated, Temperature))
