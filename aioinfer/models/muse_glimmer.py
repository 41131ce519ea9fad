"""Muse Glimmer: Gemma's norms around gated attention, with no RoPE in its global layers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from msgspec.structs import asdict, replace
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.layers.attention import QKNorm
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.parameters import derive
from aioinfer.models.decoder import DecoderLayer, DecoderModel, Layer
from aioinfer.models.gemma import Normed
from aioinfer.models.hf_config import Positive, activation, per_layer, setting
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.pillow_processor import PillowProcessor
from aioinfer.models.vision import Cut, Process, Vision, up_to
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS
from aioinfer.specs.mlp import Activation


class MuseSpec(LlamaSpec, frozen=True, kw_only=True):
    post_norm_eps: float
    logit_scale: float


class MuseModel(DecoderModel):
    def __init__(self, b: Builder, spec: MuseSpec, family: Llama) -> None:
        layer = partial(family.layer, spec)
        norm = partial(RMSNorm, size=spec.hidden_size, eps=spec.norm_eps)  # with no offset
        super().__init__(b, spec, len(spec.layers), layer, norm, logit_cap=spec.logit_cap)
        self._eps = spec.norm_eps
        if (head := self.head) is not None:
            self.head = lambda hidden: head(hidden * spec.logit_scale)

    def from_tokens(self, ctx: ForwardContext) -> Tensor:
        """Token embeddings go through a norm with no weights. Image features have had theirs."""
        x = super().from_tokens(ctx)
        normed = F.rms_norm(x, x.shape[1:], eps=self._eps)
        images = ctx.batches[0].media
        return normed if images is None else torch.where(images.is_media, x, normed)


class MuseProcessor(PillowProcessor, kw_only=True):
    resample: int = Resampling.LANCZOS.value
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    merge_size: Count = 2
    max_image_tokens: Count = 4096

    def cut(self, image: Image) -> Cut:
        rows, columns = self._grid(*image.size)
        side = self.patch_size * self.merge_size
        patches = self.patches(image, columns * side, rows * side, self.patch_size)
        frame = np.moveaxis(patches, -1, 2).reshape(-1, 3 * self.patch_size**2)
        inputs = {
            "pixel_values": np.tile(frame, self.temporal_patch_size),
            "image_grid_thw": np.array([[1, *patches.shape[:2]]]),
        }
        return Cut(inputs, rows, columns)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Round the rows and the columns of tokens up or down, to best keep the aspect ratio."""
        side = self.patch_size * self.merge_size
        rows = height / side
        columns = width / side
        if rows * columns > self.max_image_tokens:
            ratio = columns / rows
            rows = (self.max_image_tokens / ratio) ** 0.5
            columns = rows * ratio
        # transformers breaks a tie by the order of a set, as for a square image.
        roundings = math.floor, math.ceil
        grids = {(first(rows), second(columns)) for first in roundings for second in roundings}
        return min(
            (grid for grid in grids if 0 < math.prod(grid) <= self.max_image_tokens),
            key=lambda grid: abs(grid[0] / grid[1] - height / width),
            default=(max(1, round(rows)), max(1, round(columns))),
        )


class MuseVision(Vision):
    MODULES = ("vision_tower", "vision_adapter", "vision_projection")
    PROCESSOR = MuseProcessor

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"max_image_tokens": up_to(ENCODER_CACHE_TOKENS)}

    @property
    def global_layers(self) -> int:
        return int(self.config.vision_config.layer_types.count("full_attention"))

    @property
    def largest(self) -> tuple[int, int]:
        return ENCODER_CACHE_TOKENS, self.config.vision_config.merge_size**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        cut: Cut = process()
        return f"<|image_start|>{self.image_token * (cut.rows * cut.columns)}<|image_end|>", [cut]

    def by_channel(self, values: NDArray[np.float32], pixels: NDArray[Any]) -> NDArray[np.float32]:
        return np.resize(values.repeat(self.config.vision_config.patch_size**2), pixels.shape[-1])


@dataclass(frozen=True, kw_only=True)
class MuseGlimmer(Llama):
    multimodal: bool = True
    vision: type[Vision] | None = MuseVision
    attention_bias: Switch = "attention_bias"
    sliding_window: bool = True
    ignored: tuple[str, ...] = ("vision_*",)

    Spec: ClassVar[type[ModelSpec]] = MuseSpec

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, MuseSpec)
        return MuseModel(b, spec, self)

    def layer(self, spec: LlamaSpec, b: Builder, index: int) -> Layer:
        assert isinstance(spec, MuseSpec)
        after = replace(spec, norm_eps=spec.post_norm_eps)
        attention = self.gated_attention(
            spec, b / "self_attn", index, "gate_proj", torch.sigmoid_, per_head=False
        )
        return DecoderLayer(
            self.norm(spec, b / "input_layernorm"),
            Normed(attention, self.norm(after, b / "post_attention_layernorm")),
            self.norm(spec, b / "pre_feedforward_layernorm"),
            Normed(self.mlp(spec, b, index), self.norm(after, b / "post_feedforward_layernorm")),
        )

    def query_key_norm(self, spec: LlamaSpec, b: Builder) -> QKNorm:
        """The norm has no weights."""
        ones = partial(torch.ones, 2, spec.head_dim, dtype=b.dtype, device=b.device)
        return QKNorm(derive(ones), spec.norm_eps)

    def describe(self, config: Any) -> MuseSpec:
        spec = super().describe(config)
        factor = setting(config, "qk_scale_factor", Positive)
        thetas = per_layer(config, "layer_rope_theta", Annotated[float, Meta(ge=0)])
        layers = (
            replace(layer, scale=layer.scale * factor, rope=layer.rope if theta else None)
            for layer, theta in zip(spec.layers, thetas, strict=True)
        )
        cap = setting(config, "final_logit_softcapping", Positive)
        return MuseSpec(
            **asdict(replace(spec, layers=tuple(layers), norm_offset=1.0, logit_cap=cap)),
            post_norm_eps=setting(config, "post_norm_eps", Positive),
            logit_scale=setting(config, "output_multiplier", Positive),
        )

    def _activation(self, config: Any) -> Activation:
        return Activation(activation(config, "hidden_activation", "silu"))
