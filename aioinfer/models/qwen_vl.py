"""Qwen2-VL to Qwen3-VL: Qwen with M-RoPE, where later layers may get an image's features too."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.models.decoder import Layer, ResidualDecoder
from aioinfer.models.hf_config import parse, text_settings
from aioinfer.models.llama import Llama, LlamaSpec
from aioinfer.models.network import Head, Network
from aioinfer.models.qwen_video import Qwen2Video, Qwen3Video
from aioinfer.models.vision import Cut, Process, Vision, up_to
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS

_Stream = tuple[Tensor, Tensor | None, Tensor]
_Sections = Annotated[list[Annotated[int, Meta(ge=0, le=4096)]], Meta(min_length=3, max_length=3)]


class QwenVision(Vision):
    MODULES: ClassVar[tuple[str, ...]] = ("visual",)
    PROCESSOR = "qwen2_vl", "Qwen2VLImageProcessorPil"
    MROPE = True
    ALIASES: ClassVar = {
        "min_pixels": "size.shortest_edge",
        "max_pixels": "size.longest_edge",
        "size.min_pixels": "size.shortest_edge",
        "size.max_pixels": "size.longest_edge",
    }

    def __init__(self, config: Any, token: Callable[[int], str] = str) -> None:
        super().__init__(config, token)
        self.depth = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._merge: int = config.vision_config.spatial_merge_size
        if config.model_type.startswith("qwen2"):
            self.video = Qwen2Video(config, token)
        elif config.model_type.startswith("qwen"):  # other families share only Qwen's images
            self.video = Qwen3Video(config, token)

    @property
    def mark(self) -> str:
        ends = self.config.vision_start_token_id, self.config.vision_end_token_id
        return self.image_token.join(map(self.token, ends))

    @property
    def settings(self) -> dict[str, Any]:
        """Despite their names, the two `edge` settings bound an image's total number of pixels."""
        max_pixels = (
            ENCODER_CACHE_TOKENS * (self.config.vision_config.patch_size * self._merge) ** 2
        )
        sizes = {"size.shortest_edge": up_to(max_pixels), "size.longest_edge": up_to(2**53)}
        return super().settings | sizes | {"do_resize": bool}

    @property
    def global_layers(self) -> int:
        vision_config = self.config.vision_config
        return len(getattr(vision_config, "fullatt_block_indexes", range(vision_config.depth)))

    @property
    def largest(self) -> tuple[int, int]:
        return ENCODER_CACHE_TOKENS, self._merge**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        made = process()
        rows, columns = (int(side) // self._merge for side in made["image_grid_thw"][0, 1:])
        return self.image_token * (rows * columns), [Cut(dict(made), rows, columns)]

    def by_channel(self, values: NDArray[np.float32], pixels: NDArray[Any]) -> NDArray[np.float32]:
        return values.repeat(pixels.shape[-1] // 3)


class Qwen2Vision(QwenVision):
    @property
    def widths(self) -> tuple[int, int]:
        """Qwen2-VL's `hidden_size` is the language model's."""
        vision_config = self.config.vision_config
        return vision_config.embed_dim, int(vision_config.embed_dim * vision_config.mlp_ratio)


def with_mrope(
    spec: LlamaSpec, config: Any, default: list[int], mrope_interleaved: bool
) -> LlamaSpec:
    """Give the RoPE its axes. `default` is transformers' value for a missing `mrope_section`."""
    sections = msgspec.convert(config.rope_parameters.get("mrope_section", default), _Sections)
    pairs = range(len(spec.ropes[0].frequencies))
    if mrope_interleaved:
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    else:
        axes = [bisect_right([sections[0], sections[0] + sections[1]], pair) for pair in pairs]
    return replace(spec, ropes=(replace(spec.ropes[0], axes=tuple(axes)),))


@dataclass(frozen=True, slots=True)
class _WithFeatures:
    """A layer that adds its own part of the images' features, if it has one, to its output."""

    layer: Layer
    index: int | None

    def __call__(
        self, x: Tensor, residual: Tensor | None, features: Tensor, ctx: ForwardContext
    ) -> _Stream:
        x, residual = self.layer(x, residual, ctx)
        if self.index is not None:
            x.add_(features.split(x.shape[1], 1)[self.index])
        return x, residual, features


class DeepstackModel(ResidualDecoder[Tensor]):
    """Qwen3-VL's DeepStack. Image features travel beside x if a later stage needs them."""

    def __init__(self, b: Builder, spec: LlamaSpec, family: Llama, layers: int) -> None:
        def layer(b: Builder, index: int) -> _WithFeatures:
            return _WithFeatures(family.layer(spec, b, index), index if index < layers else None)

        super().__init__(b, spec, len(spec.layers), layer, partial(family.norm, spec))
        self._carries = len(spec.layers) // b.parallel.pp_size < layers
        if self._carries:
            self.stream_size *= 1 + layers

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> _Stream:
        media = ctx.batches[0].media
        assert media is not None and media.features is not None
        return embeddings, None, media.features[:, self.spec.hidden_size :]

    def send(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        x, residual, features = stream
        x = self.hidden_state(x, residual)
        return torch.cat([x, features], 1) if self._carries else x

    def receive(self, sent: Tensor, ctx: ForwardContext) -> _Stream:
        x, features = sent.tensor_split([self.spec.hidden_size], 1)
        return x.contiguous(), None, features


@dataclass(frozen=True, kw_only=True)
class QwenVL(Llama):
    multimodal: bool = True
    vision: type[Vision] | None = QwenVision
    ignored: tuple[str, ...] = ("visual.*",)
    mrope_interleaved: bool = False
    """M-RoPE's three axes take turns among the frequencies."""

    @property
    def heads(self) -> dict[str, Head]:
        """The embedders and rerankers also come under a text model's other two names."""
        return super().heads | {
            f"{self.name}Model": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        if spec.vision is None or spec.vision.depth == 1:
            return super().build(b, spec)
        return DeepstackModel(b, spec, self, spec.vision.depth - 1)

    def parse(self, settings: dict[str, Any]) -> Any:
        text = text_settings(settings) if "text_config" in settings else settings
        return parse(text, f"{self.model_type}_text")

    def describe(self, config: Any) -> LlamaSpec:
        default = [24, 20, 20] if self.mrope_interleaved else [16, 24, 24]
        return with_mrope(super().describe(config), config, default, self.mrope_interleaved)
