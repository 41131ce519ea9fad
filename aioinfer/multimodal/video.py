"""Decodes chosen frames of a video file, upright and in RGB, within limits on its size and cost.

A first pass lists the frames without decoding any, since a header may lie or, as in a browser's
WebM, say nothing. A second pass decodes only from a keyframe up to each chosen frame.
"""

from array import array
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from aioinfer.machine.cpus import usable_cores
from aioinfer.multimodal.containers import (
    check_complete,
    check_duration,
    open_track,
    stated_seconds,
)
from aioinfer.multimodal.errors import MediaError

if TYPE_CHECKING:
    from av import VideoFrame

MAX_SECONDS = 7200
MAX_FRAMES = 500_000
MAX_FRAME_PIXELS = 4096 * 4096
"""Twice 4K. A frame of this size in RGB is within `MAX_ALLOCATION`."""
MAX_DECODED_PIXELS = 1 << 37
"""The limit on all frames that are decoded on the way to the chosen ones: 66,000 in full HD."""
MAX_DRIFT_SECONDS = 0.5
MAX_DECODER_THREADS = 4
_DECODER_BYTES_PER_PIXEL = 32  # about twenty reference frames


@dataclass(frozen=True)
class Frames:
    """A video that a caller in this process has decoded already."""

    pictures: dict[int, Image.Image]
    """In RGB, by their ascending indices among the video's `num_frames`."""
    num_frames: int
    fps: float
    is_sampled: bool
    """If true, the model gets exactly these pictures."""
    decoder_bytes: int = 0

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return map(self.pictures.__getitem__, indices)


class VideoFile:
    """The generator methods yield None between steps, so that a thread can take turns at them."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.num_frames = 0
        self.fps = 1.0
        self._frame_pixels = 0
        # For each packet, in the order of decoding:
        self._times = np.empty(0, np.int64)
        self._is_key = np.empty(0, bool)
        self._shown = np.empty(0, np.int64)
        """The packets that are frames of the video, in the order in which they are shown."""
        self._tick_seconds = 0.0

    @property
    def decoder_bytes(self) -> int:
        """An estimate of the decoder's memory, for the largest frame that is known so far."""
        return self._frame_pixels * _DECODER_BYTES_PER_PIXEL

    def scan(self) -> Generator[None, None, None]:
        """List the frames, and find their rate."""
        times = array("q")
        is_key = array("b")
        is_shown = array("b")  # an edit list trims a video, and keeps what its first frame needs
        with open_track(self._data, "video") as (container, track):
            check_duration(stated := stated_seconds(container, track), MAX_SECONDS)
            self._note_size(track.width, track.height)
            last_duration = 0
            for packet in _packets(container, track):
                if packet.pts is None or packet.is_corrupt:
                    raise MediaError("is damaged (a frame is cut short, or has no time)")
                if len(times) == MAX_FRAMES:
                    raise MediaError(f"has more than {MAX_FRAMES:,} frames")
                times.append(packet.pts)
                is_key.append(packet.is_keyframe)
                is_shown.append(not packet.is_discard)
                last_duration = packet.duration or 0
                yield None
            self._tick_seconds = float(track.time_base)
            stated_fps = float(track.average_rate or 0)
        self._times = np.array(times)
        self._is_key = np.array(is_key, bool)
        shown = np.flatnonzero(is_shown)
        if not len(shown):
            raise MediaError("has no frames, or is damaged")
        self._shown = shown[self._times[shown].argsort(kind="stable")]
        self.num_frames = len(shown)
        span = float(self._seconds()[-1])
        check_duration(span, MAX_SECONDS)
        check_complete(span + last_duration * self._tick_seconds, stated)
        self.fps = _frame_rate(self.num_frames, span, stated_fps)

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image | None]:
        """Yield the frames at ascending `indices`."""
        chosen = self._packets_for(indices)
        is_needed = self._needed_packets(chosen)
        _check_cost(int(is_needed.sum()) * self._frame_pixels)
        times = self._times[chosen].tolist()[::-1]
        matrix = None
        with open_track(self._data, "video") as (container, track):
            for frame in self._decode(container, track, is_needed):
                yield None
                while frame is not None and times and (frame.pts or 0) >= times[-1]:
                    if frame.is_corrupt:
                        raise MediaError("is damaged (a frame cannot be decoded)")
                    matrix = matrix or _display_matrix(frame)
                    yield _upright(frame.to_ndarray(format="rgb24"), matrix)
                    times.pop()
        if times:
            raise MediaError("is damaged (some of its frames are missing)")

    def _seconds(self) -> NDArray[np.float64]:
        """When each frame is shown, counted from the first."""
        times = self._times[self._shown].astype(np.float64)
        return (times - float(times[0])) * self._tick_seconds

    def _packets_for(self, indices: Sequence[int]) -> NDArray[np.int64]:
        """A model is told that frame `i` is at `i / fps` seconds.

        A screen recording has frames only when something moves, and may be far from that. The frame
        that is on display at that time then stands in.
        """
        seconds = self._seconds()
        nominal = np.array(indices) / self.fps
        on_display = seconds.searchsorted(nominal, "right") - 1
        is_on_time = abs(seconds[indices] - nominal) <= MAX_DRIFT_SECONDS
        return self._shown.take(np.sort(np.where(is_on_time, indices, on_display)))

    def _needed_packets(self, chosen: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Mark the packets from each chosen one's keyframe to the next frame that is shown.

        A frame that is decoded after a keyframe and shown before it needs the keyframe before. The
        next frame is for VP8, some of whose packets give no picture.
        """
        keys = np.flatnonzero(self._is_key)
        is_needed = np.zeros(len(self._times), bool)
        num_usable = np.minimum(
            keys.searchsorted(chosen, "right"),
            self._times[keys].searchsorted(self._times[chosen], "right"),
        )
        for first, packet in zip(np.append(0, keys)[num_usable], chosen, strict=True):
            is_needed[first : packet + 2] = True
        return is_needed

    def _decode(
        self, container: Any, track: Any, is_needed: NDArray[np.bool_]
    ) -> Iterator["VideoFrame | None"]:
        decoder = track.codec_context
        decoder.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # it counts the rows' padding
        decoder.thread_type = "AUTO"
        decoder.thread_count = min(usable_cores(), MAX_DECODER_THREADS)
        ends_run = is_needed & ~np.append(is_needed[1:], False)
        num_pixels = 0
        for packet, needed, ends in zip(
            _packets(container, track), is_needed, ends_run, strict=True
        ):
            frames = decoder.decode(packet) if needed else []
            if ends:
                frames += decoder.decode(None)
                decoder.flush_buffers()
            for frame in frames:
                self._note_size(frame.width, frame.height)
                num_pixels += frame.width * frame.height
                _check_cost(num_pixels)
            yield from frames or [None]

    def _note_size(self, width: int, height: int) -> None:
        if width * height > MAX_FRAME_PIXELS:
            raise MediaError(f"has frames of more than {MAX_FRAME_PIXELS:,} pixels")
        self._frame_pixels = max(self._frame_pixels, width * height)


def _packets(container: Any, track: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(track) if packet.size)


def _check_cost(num_pixels: int) -> None:
    if num_pixels > MAX_DECODED_PIXELS:
        raise MediaError(
            f"needs more than {MAX_DECODED_PIXELS:,} pixels decoded to reach its sampled frames. "
            "Shorten it, or scale it down"
        )


def _frame_rate(num_frames: int, span: float, stated: float) -> float:
    """The stated rate is exact where timestamps are rounded, and a browser's is made up."""
    if not span:
        return stated or 1.0
    return stated if abs(span * stated - (num_frames - 1)) < 1 else (num_frames - 1) / span


def _display_matrix(frame: "VideoFrame") -> list[int]:
    """The 3 x 3 matrix by which a phone says how it was held. Pixels are row vectors to it."""
    stated = frame.side_data.get("DISPLAYMATRIX")
    return np.frombuffer(bytes(stated), np.int32).tolist() if stated else [1, 0, 0, 0, 1]


def _upright(pixels: NDArray[Any], matrix: list[int]) -> Image.Image:
    """Turn and mirror a frame, to the nearest right angle."""
    x_from_x, y_from_x, _, x_from_y, y_from_y, *_ = matrix
    image = Image.fromarray(pixels)
    x_sign = x_from_x
    y_sign = y_from_y
    if abs(y_from_x) > abs(x_from_x):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        x_sign = x_from_y
        y_sign = y_from_x
    if x_sign < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if y_sign < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image
