"""Gemma 4's images, video and audio. A video's frame is a small image that follows its time."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from aioinfer.models.hearing import Hearing
from aioinfer.models.video import FrameCount, Video, VideoSettings
from aioinfer.models.vision import Cut, Process, Vision
from aioinfer.specs.media import Timeline

SoftTokens = Literal[70, 140, 280, 560, 1120]


class Gemma4VideoSettings(VideoSettings, frozen=True, kw_only=True):
    num_frames: FrameCount | None = 32
    max_soft_tokens: SoftTokens = 70


class Gemma4Video(Video):
    Settings = Gemma4VideoSettings

    def __init__(self, config: Any, token: Callable[[int], str]) -> None:
        super().__init__(config, token)
        self.token_side = config.vision_config.patch_size * config.vision_config.pooling_kernel_size

    @property
    def patch_size(self) -> int:
        return int(self.config.vision_config.patch_size)

    def size(
        self, settings: Gemma4VideoSettings, num_frames: int, width: int, height: int
    ) -> tuple[int, int]:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as processing

        side = self.token_side // self.patch_size
        height, width = processing.get_aspect_ratio_preserving_size(
            height, width, self.patch_size, settings.max_soft_tokens * side**2, side
        )
        return width, height

    def cut(self, frames: NDArray[np.uint8]) -> Cut:
        """The padding that transformers adds for a batch changes no feature, and is left out."""
        size = self.patch_size
        _, height, width, _ = frames.shape
        rows = height // size
        columns = width // size
        patches = frames.reshape(rows, size, columns, size, 3).swapaxes(1, 2)
        y, x = divmod(np.arange(rows * columns), columns)
        inputs = {
            "pixel_values": patches.reshape(1, rows * columns, -1),
            "image_position_ids": np.stack([x, y], 1)[None],
        }
        return Cut(inputs, 1, height * width // self.token_side**2)

    def text(self, timeline: Timeline, indices: Sequence[int], tokens_per_cut: int) -> str:
        ends = map(self.token, (self.config.boi_token_id, self.config.eoi_token_id))
        tokens = (self.marks.token * tokens_per_cut).join(ends)
        times = (divmod(int(index / timeline.fps), 60) for index in indices)
        return " ".join(f"{minutes:02}:{seconds:02} {tokens}" for minutes, seconds in times)


class Gemma4Hearing(Hearing):
    MODULES: ClassVar[tuple[str, ...]] = ("audio_tower", "embed_audio")
    EXTRACTOR = "Gemma4AudioFeatureExtractor"
    MAX_SECONDS = 30
    FRAMES_PER_TOKEN = 4  # two convolutions of stride 2

    def expand(self, extractor: Any, samples: NDArray[np.float32]) -> tuple[str, Cut]:
        inputs = dict(extractor([samples], return_tensors="np"))
        tokens = int(inputs["input_features_mask"][0, :: self.FRAMES_PER_TOKEN].sum())
        ends = map(self.token, (self.config.boa_token_id, self.config.eoa_token_index))
        return (self.marks.token * tokens).join(ends), Cut(inputs, 1, tokens)


class Gemma4Vision(Vision):
    MODULES: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")
    PROCESSOR = "gemma4", "Gemma4ImageProcessorPil"
    VIDEO: ClassVar[type[Video]] = Gemma4Video
    HEARING: ClassVar[type[Hearing]] = Gemma4Hearing

    def __init__(self, config: Any, token: Callable[[int], str] = str) -> None:
        super().__init__(config, token)
        self.whole_images = config.text_config.use_bidirectional_attention == "vision"
        self.video = self.VIDEO(config, token)
        if config.audio_config is not None:
            self.hearing = self.HEARING(config, token)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"max_soft_tokens": SoftTokens}

    @property
    def largest(self) -> tuple[int, int]:
        return 1120, self.config.vision_config.pooling_kernel_size**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        inputs = dict(process())
        [tokens] = inputs.pop("num_soft_tokens_per_image")
        ends = map(self.token, (self.config.boi_token_id, self.config.eoi_token_id))
        return (self.image_token * tokens).join(ends), [Cut(inputs, 1, tokens)]

    def patches(self, cut: Cut) -> int:
        """The vision encoder computes the padding patches too."""
        return int(cut.inputs["pixel_values"].shape[1])

    def by_channel(self, values: NDArray[np.float32], pixels: NDArray[Any]) -> NDArray[np.float32]:
        return np.tile(values, pixels.shape[-1] // 3)
