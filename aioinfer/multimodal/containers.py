"""Opens an audio or video file with PyAV, so that FFmpeg can read nothing but the file's bytes."""

import ctypes
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from aioinfer.multimodal.errors import MediaError

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_TRACKS = 16
MAX_ALLOCATION = 64 << 20
"""FFmpeg indexes an MP4 as it opens it, and a header of 5 kB can claim gigabytes of entries."""

_FORMATS = {
    "audio": ("wav,mp3,flac,ogg,mov,matroska,aac,aiff", "a WAV, MP3, FLAC, Ogg, M4A or WebM file"),
    "video": ("mov,matroska", "an MP4, MOV, WebM or MKV file"),
}
"""FFmpeg's demuxers, and the words for them. No playlist is among them: those name other files."""
_VIDEO_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg", "prores")


@contextmanager
def open_track(
    data: bytes, modality: Literal["audio", "video"]
) -> Iterator[tuple["InputContainer", Any]]:
    """Yield the file and its main track of a kind. FFmpeg's errors in the block become MediaError.

    The format is found from the content alone.
    """
    try:
        import av
    except ImportError:
        raise MediaError(
            "cannot be decoded, because the server lacks PyAV. Install `aioinfer[media]` there"
        ) from None
    # PyAV has no binding for this limit, which is one for the whole process.
    ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(MAX_ALLOCATION))
    demuxers, words = _FORMATS[modality]
    options = {
        "format_whitelist": demuxers,
        "protocol_whitelist": "none",
        "max_streams": str(MAX_TRACKS),
        # Opening a file decodes the first frames of every track, unless its decoder is barred.
        "codec_whitelist": "none",
    }
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except MemoryError:
        raise MediaError(f"has more than {MAX_TRACKS} tracks, or a damaged header") from None
    except av.FFmpegError:
        raise MediaError(f"is not {words}, or is damaged") from None
    with container:
        try:
            yield container, _main_track(container, modality)
        except av.FFmpegError as error:
            raise MediaError(f"is damaged ({error.strerror})") from None


def _main_track(container: "InputContainer", modality: Literal["audio", "video"]) -> Any:
    """The default track, or else the first. An album's cover is no video."""
    from av.stream import Disposition

    tracks = [
        track
        for track in getattr(container.streams, modality)
        if not track.disposition & Disposition.attached_pic
    ]
    if not tracks:
        raise MediaError(f"has no {modality} track")
    decodable = [
        track
        for track in tracks
        if track.codec_context
        and (modality == "audio" or track.codec_context.name in _VIDEO_DECODERS)
    ]
    if not decodable:
        raise MediaError(f"has its {modality} in a codec that is not supported")
    return next((x for x in decodable if x.disposition & Disposition.default), decodable[0])


def stated_seconds(container: "InputContainer", track: Any) -> float:
    """The track's duration by the file's header, or 0 if that has none that can be relied on."""
    seconds = float((track.duration or 0) * track.time_base)
    match container.format.name.partition(",")[0]:
        case "mov" | "flac":
            return seconds
        case "mp3" if seconds * (track.bit_rate or 0) / 8 > 1.1 * (container.size or 0):
            return seconds  # more than the file holds, and so not an estimate from its size
        case "matroska" if container.duration and len(container.streams) == 1:
            return (container.duration - (container.start_time or 0)) / 1e6
        case _:  # FFmpeg may have estimated a duration from the bit rate
            return 0


def check_duration(seconds: float, max_seconds: float) -> None:
    """Encoders pad a recording by a few frames, so the limit has a quarter second of slack."""
    if seconds > max_seconds + 0.25:
        raise MediaError(f"is longer than {max_seconds:,g} seconds")


def check_complete(seconds: float, stated: float) -> None:
    """Refuse a file that has lost its end, as an interrupted copy has."""
    if seconds < 0.98 * stated - 0.5:
        raise MediaError(f"is damaged (it ends after {seconds:.1f} of its {stated:.1f} seconds)")
