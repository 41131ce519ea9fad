"""A recipe turns one kind of media file into crops, and into the text that holds their tokens."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from aioinfer.loader.media_settings import MediaSettings, Processors, with_settings
from aioinfer.multimodal.audio import Samples, read_audio
from aioinfer.multimodal.budget import Reservation
from aioinfer.multimodal.crops import Crop, make_crop
from aioinfer.multimodal.decoding import decode, decoding_cost
from aioinfer.multimodal.errors import MediaError, TooManyTokensError
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.multimodal.video import Frames, VideoFile
from aioinfer.specs.media import Marks, Modality, Timeline
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS

if TYPE_CHECKING:
    from aioinfer.layers.vision_encoder import VisionSpec
    from aioinfer.models.vision import Cut, Vision

_MIN_AUDIO_SECONDS = 0.04  # one token


class Processed(NamedTuple):
    text: str
    """The text, with the item's tokens in it, that replaces the placeholder in the prompt."""
    crops: list[Crop]
    """Equal crops, such as the tiles of a blank page, share one object."""

    @classmethod
    def of(cls, text: str, crops: Iterable[Crop]) -> "Processed":
        distinct: dict[bytes, Crop] = {}
        return cls(text, [distinct.setdefault(crop.digest, crop) for crop in crops])

    @property
    def nbytes(self) -> int:
        sizes = {crop.digest: len(crop.inputs) for crop in self.crops}
        return len(self.text) + sum(sizes.values())


@dataclass(frozen=True)
class Job:
    """What a request lends a recipe to process one file."""

    threads: MediaThreads
    reservation: Reservation
    """Holds the memory that the work takes. The caller releases it."""
    scope: str
    """The client's cache scope, which the crops' digests include."""
    max_tokens: int
    min_cost: int
    """Can send a small image to a slower lane."""


class Recipe(ABC):
    marks: Marks
    digest: bytes
    """A hash of the recipe's settings."""

    @abstractmethod
    async def process(self, data: bytes, job: Job) -> Processed:
        """Raises MediaError for a file that cannot be used."""


class Recipes(dict[Modality, Recipe]):
    """The recipe for each kind of media that a model is served with."""

    def __init__(self, vision: "Vision", spec: "VisionSpec", processors: Processors) -> None:
        self._vision = vision
        self._spec = spec
        self._processors = processors
        if processors.image is not None:
            self["image"] = ImageRecipe(vision, spec, processors)
        if processors.video is not None:
            self["video"] = VideoRecipe(vision, spec, processors)
        if processors.audio is not None:
            self["audio"] = AudioRecipe(vision, spec, processors)

    def with_settings(self, settings: MediaSettings) -> "Recipes":
        """Return a copy with a request's settings. Raises SettingsError for bad ones."""
        processors = with_settings(self._vision, self._processors, settings)
        return Recipes(self._vision, self._spec, processors)


class _PixelRecipe(Recipe):
    """Pixels stay in uint8 so that they are cheap to send. The ranks rescale and normalize them."""

    def __init__(self, vision: "Vision", spec: "VisionSpec", settings: Any) -> None:
        self.vision = vision
        self._spec = spec
        ones = np.ones(3, np.float32)
        scale = settings.rescale_factor if settings.do_rescale else 1
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        self._scale = (ones * scale / std).astype(np.float32)
        self._shift = (-ones * mean / std).astype(np.float32)

    def _crop(self, cut: "Cut", scope: str, time: int | None = None) -> Crop:
        _check_tokens(cut.rows * cut.columns)
        pixels = np.asarray(cut.inputs["pixel_values"]).astype(np.uint8)
        arrays: dict[str, Any] = cut.inputs | {
            "pixel_values": pixels,
            "scale": self.vision.by_channel(self._scale, pixels),
            "shift": self.vision.by_channel(self._shift, pixels),
        }
        flops = self._spec.flops(self.vision.patches(cut))
        grid = cut.rows, cut.columns
        return make_crop(arrays, scope, grid, flops, self.vision.whole_images, time)


class ImageRecipe(_PixelRecipe):
    def __init__(self, vision: "Vision", spec: "VisionSpec", processors: Processors) -> None:
        super().__init__(vision, spec, processors.image)
        self._processor = processors.image
        self._background = processors.background
        self.marks = vision.marks
        self.digest = _digest("image", self._processor.to_json_string(), self._background)

    async def process(self, data: bytes, job: Job) -> Processed:
        cost = await job.threads.run(len(data), decoding_cost, data)
        return await job.threads.run(max(cost, job.min_cost), self.apply, data, job.scope)

    def apply(self, data: bytes, scope: str) -> Processed:
        image = decode(data, self._background)
        process = partial(self._processor, [image], do_rescale=False, do_normalize=False)
        with _suiting_the_model():
            text, cuts = self.vision.expand(process)
        return Processed.of(text, (self._crop(cut, scope) for cut in cuts))


class VideoRecipe(_PixelRecipe):
    """A video becomes many crops, so that it reaches the encoder in pieces as small as images."""

    def __init__(self, vision: "Vision", spec: "VisionSpec", processors: Processors) -> None:
        assert vision.video and processors.video
        super().__init__(vision, spec, processors.video)
        self._video = vision.video
        self._settings = processors.video
        self.marks = vision.video.marks
        self.digest = _digest("video", self._settings)

    async def process(self, data: bytes, job: Job) -> Processed:
        file = VideoFile(data)
        async for _ in job.threads.stream("video", file.scan()):
            pass
        return await self.from_frames(file, job)

    async def from_frames(self, file: VideoFile | Frames, job: Job) -> Processed:
        timeline = Timeline(file.num_frames, file.fps)
        if isinstance(file, Frames) and file.is_sampled:
            sampled = [*file.pictures]
        else:
            sampled = self._video.sample(self._settings, timeline)
        # The last frame is repeated to fill the last cut.
        indices = sampled + sampled[-1:] * (-len(sampled) % self._video.frames_per_cut)
        num_cuts = len(indices) // self._video.frames_per_cut
        decoder_bytes = file.decoder_bytes
        job.reservation.grow(decoder_bytes)
        crops: list[Crop] = []
        steps = self._crops(file, timeline, indices, len(sampled), job.scope)
        async for crop in job.threads.stream("video", steps):
            if crop.tokens * num_cuts > job.max_tokens:
                raise TooManyTokensError(crop.tokens * num_cuts)
            job.reservation.grow(len(crop.inputs) + file.decoder_bytes - decoder_bytes)
            decoder_bytes = file.decoder_bytes
            crops.append(crop)
        return Processed.of(self._video.text(timeline, indices, crops[0].tokens), crops)

    def _crops(
        self,
        file: VideoFile | Frames,
        timeline: Timeline,
        indices: list[int],
        num_sampled: int,
        scope: str,
    ) -> Generator[Crop | None, None, None]:
        """The first frame sets the size for all, since a browser's recording may change its own."""
        video = self._video
        size = None
        frames: list[Any] = []
        num_cuts = 0
        for image in file.frames(indices):
            if image is not None:
                size = size or self._size(num_sampled, *image.size)
                frames.append(np.asarray(image.resize(size, self._settings.resample)))
            if len(frames) < video.frames_per_cut:
                yield None
                continue
            time = video.time(timeline, num_sampled, num_cuts)
            yield self._crop(video.cut(np.stack(frames)), scope, time)
            frames.clear()
            num_cuts += 1

    def _size(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        with _suiting_the_model():
            width, height = self._video.size(self._settings, num_frames, width, height)
        _check_tokens(width * height // self._video.token_side**2)
        return width, height


class AudioRecipe(Recipe):
    def __init__(self, vision: "Vision", spec: "VisionSpec", processors: Processors) -> None:
        assert vision.hearing
        self._hearing = vision.hearing
        self._spec = spec
        self._extractor = processors.audio
        self.marks = vision.hearing.marks
        self.digest = _digest("audio")

    async def process(self, data: bytes, job: Job) -> Processed:
        rate = self._extractor.sampling_rate
        max_seconds = self._hearing.MAX_SECONDS
        samples = await read_audio(data, rate, max_seconds, job.threads, job.reservation.grow)
        cost = max(len(samples), job.min_cost)
        return await job.threads.run(cost, self.from_samples, samples, job.scope)

    def from_samples(self, samples: Samples, scope: str) -> Processed:
        if len(samples) < _MIN_AUDIO_SECONDS * self._extractor.sampling_rate:
            raise MediaError(f"is shorter than {_MIN_AUDIO_SECONDS} seconds")
        text, cut = self._hearing.expand(self._extractor, samples)
        flops = self._spec.audio_flops(cut.columns)
        return Processed(text, [make_crop(cut.inputs, scope, (cut.rows, cut.columns), flops)])


def _digest(*settings: object) -> bytes:
    return sha256(msgspec.json.encode(settings)).digest()


def _check_tokens(num_tokens: int) -> None:
    if not 0 < num_tokens <= ENCODER_CACHE_TOKENS:
        raise MediaError(f"would take no tokens, or more than {ENCODER_CACHE_TOKENS:,}")


@contextmanager
def _suiting_the_model() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # for example, an extreme aspect ratio
        raise MediaError(f"does not suit this model ({str(error)[:200]})") from None
