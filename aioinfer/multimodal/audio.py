"""Decodes an audio file, or a video's sound, into mono samples at a model's sample rate."""

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aioinfer.multimodal.containers import (
    check_complete,
    check_duration,
    open_track,
    stated_seconds,
)
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

Samples = NDArray[np.float32]

MAX_SAMPLE_RATE = 768_000
"""The resampler's filter grows with the ratio of the two rates."""
MIN_SAMPLE_RATE = 1000
MAX_CHANNELS = 64
MAX_FORMAT_CHANGES = 1000
"""Files that were joined may change their sample rate, and each change builds a new filter."""
_MAX_AMPLITUDE = 2.0**31  # some programs store integer samples as floats
_MIN_RIFF_PLACEHOLDER = 0x7F000000  # a program that writes to a pipe states 2 or 4 GiB


async def read_audio(
    data: bytes,
    sample_rate: int,
    max_seconds: float,
    threads: MediaThreads,
    reserve: Callable[[int], None] = lambda size: None,
) -> Samples:
    """Decode a whole file off the event loop. Raises MediaError.

    `reserve` is called with the size of each block of samples, and may raise to stop the decoding.
    """
    samples = bytearray()  # grows in place, where joining the blocks would need them twice
    async for block in threads.stream("audio", decode_audio(data, sample_rate, max_seconds)):
        reserve(block.nbytes)
        samples += block.data
    return np.frombuffer(samples, np.float32)


def decode_audio(
    data: bytes, sample_rate: int, max_seconds: float
) -> Generator[Samples | None, None, None]:
    """Yield blocks of samples, each the mean of the channels, and None for a step that has none."""
    _check_riff_size(data)
    seconds = 0.0
    last_time = 0.0  # later than `seconds` if a recorder left out the pauses
    with open_track(data, "audio") as (container, track):
        check_duration(stated := stated_seconds(container, track), max_seconds)
        resampler = _Resampler(sample_rate)
        for frame in _frames(container, track):
            if frame is not None:
                _check_format(frame)
                seconds += frame.samples / frame.sample_rate
                check_duration(seconds, max_seconds)
                last_time = frame.time or 0
                yield from resampler.push(frame)
            yield None
        yield from resampler.flush()
        if not seconds:
            raise MediaError("has no sound in it, or is damaged")
        check_complete(max(seconds, last_time), stated)


def _frames(container: "InputContainer", track: Any) -> Iterator["AudioFrame | None"]:
    """Yield the decoded frames, and None for each packet.

    Bytes that are no audio are harmless at the file's end, where taggers put theirs and recorders
    leave half a frame. So are the tags between MP3 files that were joined. Any others are damage.
    """
    from av import InvalidDataError

    damage = None
    for packet in container.demux(track):
        yield None
        try:
            frames = packet.decode()
        except InvalidDataError as error:
            if not bytes(packet).startswith((b"ID3", b"TAG")):
                damage = error
            continue
        if damage and packet.size and frames:
            raise damage
        yield from frames


def _check_riff_size(data: bytes) -> None:
    """FFmpeg takes a WAV file that has lost its end for a shorter one."""
    stated = int.from_bytes(data[4:8], "little") if data.startswith(b"RIFF") else 0
    if len(data) < 0.98 * stated and stated < _MIN_RIFF_PLACEHOLDER:
        raise MediaError(f"is damaged (it ends after {len(data):,} of its {stated + 8:,} bytes)")


def _check_format(frame: "AudioFrame") -> None:
    if not MIN_SAMPLE_RATE <= frame.sample_rate <= MAX_SAMPLE_RATE:
        raise MediaError(
            f"has a sample rate of {frame.sample_rate:,} Hz, which is not between "
            f"{MIN_SAMPLE_RATE:,} and {MAX_SAMPLE_RATE:,}"
        )
    if frame.layout.nb_channels > MAX_CHANNELS:
        raise MediaError(f"has more than {MAX_CHANNELS} channels")


class _Resampler:
    """Converts frames to mono at one rate, also if their format changes on the way."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._format: tuple[str, str, int] | None = None
        self._num_changes = 0
        self._resampler: Any = None

    def push(self, frame: "AudioFrame") -> Iterator[Samples]:
        from av import AudioResampler

        format = frame.format.name, frame.layout.name, frame.sample_rate
        if format != self._format:
            yield from self.flush()
            self._num_changes += 1
            if self._num_changes > MAX_FORMAT_CHANGES:
                raise MediaError(f"changes its format more than {MAX_FORMAT_CHANGES:,} times")
            self._format = format
            # The channels stay: FFmpeg's downmix would weight them, and make stereo 3 dB louder.
            self._resampler = AudioResampler("flt", frame.layout, self._sample_rate)
        frame.pts = None
        yield from map(_mono, self._resampler.resample(frame))

    def flush(self) -> Iterator[Samples]:
        if self._resampler:
            yield from map(_mono, self._resampler.resample(None))


def _mono(frame: Any) -> Samples:
    channels = frame.layout.nb_channels
    interleaved = np.frombuffer(frame.planes[0], np.float32, frame.samples * channels)
    if not np.abs(interleaved).max(initial=0) <= _MAX_AMPLITUDE:
        raise MediaError("is damaged (it has samples that are not finite, or far out of range)")
    mono: Samples = interleaved.reshape(-1, channels) @ np.full(channels, 1 / channels, np.float32)
    return mono
