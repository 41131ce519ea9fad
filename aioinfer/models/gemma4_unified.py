"""Gemma 4 12B: Gemma 4's decoder, which embeds patches and samples directly, with no encoder."""

import re
from dataclasses import dataclass
from functools import partial

from aioinfer.models.gemma4 import Gemma4
from aioinfer.models.gemma4_media import Gemma4Hearing, Gemma4Video, Gemma4Vision
from aioinfer.models.vision import Cut, Process, Vision


class Gemma4UnifiedVideo(Gemma4Video):
    @property
    def patch_size(self) -> int:
        return self.token_side


class Gemma4UnifiedHearing(Gemma4Hearing):
    MODULES = ("embed_audio",)
    EXTRACTOR = "Gemma4UnifiedAudioFeatureExtractor"
    FRAMES_PER_TOKEN = 1


class Gemma4UnifiedVision(Gemma4Vision):
    MODULES = ("embed_vision",)
    VIDEO = Gemma4UnifiedVideo
    HEARING = Gemma4UnifiedHearing

    @property
    def global_layers(self) -> int:
        return 0

    @property
    def widths(self) -> tuple[int, int]:
        return self.config.vision_config.mm_embed_dim, 0

    @property
    def largest(self) -> tuple[int, int]:
        return super().largest[0], 1

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        """A token is one large patch. This model's own processor needs torchvision, and Gemma 4's
        gives the same patches when it is asked for that size and no pooling."""
        size = self.config.vision_config.model_patch_size
        return super().expand(partial(process, patch_size=size, pooling_kernel_size=1))


@dataclass(frozen=True, kw_only=True)
class Gemma4Unified(Gemma4):
    multimodal: bool = True
    vision: type[Vision] | None = Gemma4UnifiedVision

    def tensor_name(self, key: str) -> str:
        """The layers use Google's names, to which this method maps transformers' own."""
        name = super().tensor_name(key).replace(".multimodal_embedder.", ".")
        return re.sub(r"^embed_vision\.(?=patch_|pos_)", "vision_embedder.", name)
