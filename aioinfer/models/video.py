"""The interface of a family's video: which frames it takes, and how they become tokens.

transformers' video processors need torchvision and a whole video in memory. Ours follow their
rules, and take a video a few frames at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from aioinfer.models.vision import Cut, Factors, Means, Resample
from aioinfer.specs.media import Marks, Timeline

MAX_SAMPLED_FRAMES = 4096
FrameCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLED_FRAMES)]
FrameRate = Annotated[float, Meta(gt=0, le=1000)]


class VideoSettings(Struct, frozen=True, kw_only=True):
    """The settings of transformers' video processor that may change, under its names."""

    ALIASES: ClassVar[dict[str, str]] = {}
    """Other names for the keys of `size`."""

    fps: FrameRate | None = None
    num_frames: FrameCount | None = None
    min_frames: FrameCount = 1
    max_frames: FrameCount = 768
    resample: Resample = 3  # bicubic
    do_rescale: bool = True
    rescale_factor: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1 / 255
    do_normalize: bool = True
    image_mean: Means = 0.0
    image_std: Factors = 1.0

    def count(self, timeline: Timeline) -> int:
        """The number of frames to take. If `fps` and `num_frames` are both set, the lower wins."""
        counts = [timeline.num_frames, self.num_frames or self.max_frames]
        if self.fps:
            counts.append(max(int(timeline.num_frames / timeline.fps * self.fps), self.min_frames))
        return min(counts)


class Video(ABC):
    Settings: ClassVar[type[VideoSettings]]
    frames_per_cut = 1
    token_side: int
    """The width and height of a token, in pixels."""

    def __init__(self, config: Any, token: Callable[[int], str]) -> None:
        """`config` is transformers' whole one, and `token` gives an id's text."""
        self.config = config
        self.token = token

    @property
    def marks(self) -> Marks:
        token = self.token(self.config.video_token_id)
        return Marks(self.config.video_token_id, token, token, token)

    def sample(self, settings: Any, timeline: Timeline) -> list[int]:
        """The indices of the frames to take, in order."""
        return evenly_spaced(settings.count(timeline), timeline)

    @abstractmethod
    def size(self, settings: Any, num_frames: int, width: int, height: int) -> tuple[int, int]:
        """The width and height to resize to. Raises ValueError for a shape that has none."""

    @abstractmethod
    def cut(self, frames: NDArray[np.uint8]) -> Cut:
        """Turn resized frames, as [frames_per_cut, height, width, 3], into an image's inputs."""

    @abstractmethod
    def text(self, timeline: Timeline, indices: Sequence[int], tokens_per_cut: int) -> str:
        """The text for the placeholder. `indices` has `frames_per_cut` frames for each cut."""

    def time(self, timeline: Timeline, num_sampled: int, cut_index: int) -> int | None:
        """The cut's temporal position, if M-RoPE counts it from the video's first cut."""
        return None


def evenly_spaced(count: int, timeline: Timeline) -> list[int]:
    return [index * timeline.num_frames // count for index in range(count)]
