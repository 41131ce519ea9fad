"""An uploaded audio file, which is checked whole and then handed out a clip at a time."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from aioinfer.errors import RequestError
from aioinfer.multimodal.audio import decode_audio
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.specs.audio import SAMPLE_RATE
from aioinfer.speech.clips import Clip, cut_into_clips


@dataclass
class Recording:
    """A recording of several clips is decoded twice, so that its samples are never all in memory.

    Decoding takes a small part of the model's time. The first pass finds a file that is damaged or
    too long before the model has done any work, and while the reply can still be a 400.
    """

    data: bytes
    clip_samples: int
    max_seconds: float
    threads: MediaThreads
    seconds: float = 0
    """The length, once `check` has returned."""
    _only_clip: Clip | None = None

    async def check(self) -> None:
        try:
            async for clip in self._decode():
                self.seconds = clip.end / SAMPLE_RATE
                self._only_clip = None if clip.start else clip
        except MediaError as error:
            raise RequestError(f"The file {error}.", "file") from None

    async def clips(self) -> AsyncIterator[Clip]:
        if self._only_clip:
            yield self._only_clip
        else:
            async for clip in self._decode():
                yield clip

    def _decode(self) -> AsyncIterator[Clip]:
        blocks = decode_audio(self.data, SAMPLE_RATE, self.max_seconds)
        return self.threads.stream("audio", cut_into_clips(blocks, self.clip_samples))
