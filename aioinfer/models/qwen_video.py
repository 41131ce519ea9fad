"""Qwen's video. The vision encoder takes frames in pairs, and no pair attends to another."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from aioinfer.models.video import (
    FrameCount,
    FrameRate,
    Video,
    VideoSettings,
    evenly_spaced,
)
from aioinfer.models.vision import Cut, Factors, Means
from aioinfer.specs.media import Marks, Timeline

_Count = Annotated[int, Meta(ge=1, le=2**53)]


class PixelBounds(Struct, frozen=True):
    """Despite their names, the two edges bound a number of pixels."""

    shortest_edge: _Count
    longest_edge: _Count


class QwenSettings(VideoSettings, frozen=True, kw_only=True):
    fps: FrameRate | None = 2
    min_frames: FrameCount = 4
    cap_pixels_per_frame: bool = False


class Qwen2Settings(QwenSettings, frozen=True, kw_only=True):
    ALIASES: ClassVar = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}

    size: PixelBounds = PixelBounds(128 * 28**2, 768 * 28**2)
    """Bounds each frame."""
    max_video_tokens: _Count = 128_000
    image_mean: Means = field(default_factory=lambda: [0.48145466, 0.4578275, 0.40821073])
    image_std: Factors = field(default_factory=lambda: [0.26862954, 0.26130258, 0.27577711])


class Qwen3Settings(QwenSettings, frozen=True, kw_only=True):
    size: PixelBounds = PixelBounds(128 * 32**2, 768 * 32**2)
    """Bounds all frames together."""
    max_video_tokens: _Count = 768
    image_mean: Means = 0.5
    image_std: Factors = 0.5


class QwenVideo(Video):
    def __init__(self, config: Any, token: Callable[[int], str]) -> None:
        super().__init__(config, token)
        self.frames_per_cut = config.vision_config.temporal_patch_size
        self._patch: int = config.vision_config.patch_size
        self._merge: int = config.vision_config.spatial_merge_size
        self.token_side = self._patch * self._merge

    @property
    def marks(self) -> Marks:
        marks = super().marks
        return marks._replace(mark=self._enclosed(marks.token))

    def cut(self, frames: NDArray[np.uint8]) -> Cut:
        count, height, width, _ = frames.shape
        rows = height // self.token_side
        columns = width // self.token_side
        merge = self._merge
        split = frames.reshape(count, rows, merge, self._patch, columns, merge, self._patch, 3)
        # Patches go token by token, and a patch's values by channel, frame, row and column.
        patches = split.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(rows * columns * merge**2, -1)
        grid = np.array([[1, rows * merge, columns * merge]])
        return Cut({"pixel_values": patches, "image_grid_thw": grid}, rows, columns)

    def _enclosed(self, text: str) -> str:
        ends = self.config.vision_start_token_id, self.config.vision_end_token_id
        return text.join(map(self.token, ends))

    def _fit(self, width: int, height: int, low: float, high: float) -> tuple[int, int]:
        """The nearest size in whole tokens that has between `low` and `high` pixels."""
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as processing

        smart_resize: Any = processing.smart_resize
        height, width = smart_resize(height, width, self.token_side, low, high)
        return width, height


class Qwen2Video(QwenVideo):
    """Qwen2-VL and Qwen2.5-VL, whose video is one run of tokens with its time in M-RoPE."""

    Settings = Qwen2Settings

    def sample(self, settings: Qwen2Settings, timeline: Timeline) -> list[int]:
        pair = self.frames_per_cut
        count = settings.count(timeline)
        pairs = count // pair if settings.fps else round(count / pair)
        return evenly_spaced(max(1, min(pairs, timeline.num_frames // pair)) * pair, timeline)

    def size(
        self, settings: Qwen2Settings, num_frames: int, width: int, height: int
    ) -> tuple[int, int]:
        low = settings.size.shortest_edge
        high = settings.size.longest_edge
        if settings.cap_pixels_per_frame:
            total = int(settings.max_video_tokens * self.token_side**2 * 0.9)
            high = max(min(high, total * self.frames_per_cut // num_frames), int(low * 1.05))
        return self._fit(width, height, low, high)

    def text(self, timeline: Timeline, indices: Sequence[int], tokens_per_cut: int) -> str:
        return self.marks.token * (len(indices) // self.frames_per_cut * tokens_per_cut)

    def time(self, timeline: Timeline, num_sampled: int, cut_index: int) -> int | None:
        if not cut_index:
            return None
        if self.config.model_type == "qwen2_vl":
            return cut_index
        sampled_fps = num_sampled / timeline.num_frames * timeline.fps
        # transformers multiplies in float32, which decides the cases next to a whole number.
        seconds_per_cut = np.float32(self.frames_per_cut / sampled_fps)
        interval = np.float32(self.config.vision_config.tokens_per_second) * seconds_per_cut
        return int(np.float32(cut_index) * interval)


class Qwen3Video(QwenVideo):
    """Qwen3-VL and later, where each pair of frames is an image that follows its time in text."""

    Settings = Qwen3Settings

    @property
    def marks(self) -> Marks:
        """Each pair has its own start and end token, which replace the template's."""
        marks = super().marks
        return marks._replace(placeholder=marks.mark)

    def sample(self, settings: Qwen3Settings, timeline: Timeline) -> list[int]:
        spaced = np.linspace(0, timeline.num_frames - 1, settings.count(timeline))
        return [int(index) for index in spaced.round()]

    def size(
        self, settings: Qwen3Settings, num_frames: int, width: int, height: int
    ) -> tuple[int, int]:
        low = settings.size.shortest_edge
        high = settings.size.longest_edge
        if settings.cap_pixels_per_frame:
            cap = settings.max_video_tokens * self.token_side**2
            high = max(min(cap, high // num_frames), int(low * 1.05)) * num_frames
        if (scale := self.token_side / min(width, height)) > 1:
            width = int(width * scale)
            height = int(height * scale)
        num_padded = num_frames + -num_frames % self.frames_per_cut
        return self._fit(width, height, low / num_padded, high / num_padded)

    def text(self, timeline: Timeline, indices: Sequence[int], tokens_per_cut: int) -> str:
        times = np.reshape(indices, (-1, self.frames_per_cut)) / timeline.fps
        tokens = self._enclosed(self.marks.token * tokens_per_cut)
        return "".join(f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{tokens}" for pair in times)
