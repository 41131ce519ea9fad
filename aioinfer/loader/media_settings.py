"""Applies `mm_processor_kwargs` and `media_io_kwargs`, from the flags or from a request.

transformers' processors ignore a key that they do not know, and accept values whose pixels the
vision encoder would fail on. Only the settings that a family lists may therefore change.
"""

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

if TYPE_CHECKING:
    from aioinfer.models.video import VideoSettings
    from aioinfer.models.vision import Vision

_Level = Annotated[int, Meta(ge=0, le=255)]
Color = tuple[_Level, _Level, _Level]
WHITE = 255, 255, 255

_SAMPLING = ("fps", "num_frames", "min_frames", "max_frames")
_VIDEO_ONLY = {*_SAMPLING, "videos_kwargs", "cap_pixels_per_frame", "max_video_tokens"}
# Frames are always sampled here, and the rest choose how transformers computes or batches.
_NO_EFFECT = {
    "audio_kwargs", "do_sample_frames", "use_audio_in_video", "device", "disable_grouping",
    "do_pad", "return_metadata", "return_tensors", "use_fast",
}  # fmt: skip
# vLLM's keys that choose or tune a decoder.
_DECODER_KEYS = {
    "audio_backend", "backend", "device", "frame_recovery", "hw_decoders", "max_height",
    "max_width", "num_ffmpeg_threads", "pool_size", "seek_mode", "timeout_sec", "video_backend",
}  # fmt: skip
_IO_KEYS = {"image": ("rgba_background_color",), "video": _SAMPLING, "audio": ()}


class MediaSettings(NamedTuple):
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


NO_SETTINGS = MediaSettings()


class SettingsError(ValueError):
    """The message is written to follow the name of `field`, or of its flag."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Processors:
    """What turns each kind of media into an encoder's inputs. None is for a kind not served."""

    image: Any = None
    """transformers' image processor."""
    video: "VideoSettings | None" = None
    audio: Any = None
    """transformers' feature extractor."""
    background: Color = WHITE
    """The color behind a transparent image."""


def has_pyav() -> bool:
    """Whether PyAV is installed, without which no video or audio is served."""
    return find_spec("av") is not None


def with_settings(vision: "Vision", processors: Processors, settings: MediaSettings) -> Processors:
    """Return new processors. Where both fields set a video's frames, `media_io_kwargs` wins."""
    steps = _with_processor_kwargs, _with_io_kwargs
    for field, stated, apply in zip(settings._fields, settings, steps, strict=True):
        try:
            processors = apply(vision, processors, stated) if stated else processors
        except ValueError as error:
            raise SettingsError(field, str(error)) from None
    return processors


def video_settings(kind: type["VideoSettings"], stated: Mapping[str, Any]) -> "VideoSettings":
    """A checkpoint's settings. Its other keys describe the encoder, as config.json does too."""
    return _updated(kind(), {key: x for key, x in stated.items() if key in _video_keys(kind)})


def _with_processor_kwargs(
    vision: "Vision", processors: Processors, settings: dict[str, Any]
) -> Processors:
    """As in transformers, a key is for images and video, unless it is scoped to one of them."""
    if processors.image is not None:
        processors = replace(processors, image=_for_images(vision, processors.image, settings))
    if (video := processors.video) is None:
        return processors
    known = _video_keys(type(video))
    if processors.image is None:  # otherwise the image processor has checked these keys
        _check_keys(settings.keys() - _NO_EFFECT - _VIDEO_ONLY - {"images_kwargs"}, known)
    scoped = _object("videos_kwargs", settings.get("videos_kwargs"))
    _check_keys(scoped.keys() - _NO_EFFECT, known, " in `videos_kwargs`")
    stated = {key: x for key, x in (settings | scoped).items() if key in known}
    return replace(processors, video=_updated(video, stated))


def _with_io_kwargs(_: "Vision", processors: Processors, settings: dict[str, Any]) -> Processors:
    _check_keys(settings.keys(), _IO_KEYS.keys())
    stated = {name: _object(name, settings.get(name)) for name in _IO_KEYS}
    for name, known in _IO_KEYS.items():
        _check_keys(stated[name].keys() - _DECODER_KEYS, known, f" in `{name}`")
    if (color := stated["image"].get("rgba_background_color")) is not None:
        processors = replace(processors, background=_checked("rgba_background_color", color, Color))
    if processors.video is None:
        return processors
    # To vLLM, -1 leaves the choice of frames to the processor.
    sampling = {key: x for key, x in stated["video"].items() if key in _SAMPLING and x != -1}
    return replace(processors, video=_updated(processors.video, sampling))


def _video_keys(kind: type["VideoSettings"]) -> set[str]:
    return {*kind.__struct_fields__, *kind.ALIASES}


def _updated(video: "VideoSettings", settings: Mapping[str, Any]) -> "VideoSettings":
    """`fps` or `num_frames` alone replaces the other, and a part of `size` leaves the rest."""
    stated = {key: x for key, x in settings.items() if x is not None}
    current = msgspec.to_builtins(video)
    if "fps" in stated or "num_frames" in stated:
        current |= {"fps": None, "num_frames": None}
    if "size" in current:
        aliased = {key: stated.pop(key) for key in video.ALIASES if key in stated}
        bounds = _object("size", stated.get("size")) | aliased
        bounds = {video.ALIASES.get(key, key): x for key, x in bounds.items() if x is not None}
        _check_keys(bounds.keys(), current["size"].keys(), " in `size`")
        stated["size"] = current["size"] | bounds
    try:
        return msgspec.convert(current | stated, type(video), strict=False)  # 4096.0 is 4096
    except msgspec.ValidationError as error:
        raise ValueError(f"has a wrong setting for video: {error}") from None


def _for_images(vision: "Vision", processor: Any, settings: Mapping[str, Any]) -> Any:
    stated = {key: x for key, x in processor.to_dict().items() if key not in vision.ALIASES}
    current = dict.fromkeys(processor.valid_kwargs.__annotations__) | dict(_flatten(stated))
    for key, value in _flatten(settings):
        name = vision.ALIASES.get(key, key)
        if name in current and (value is None or (value or None) == (current[name] or None)):
            continue
        if name not in vision.settings:
            known = ", ".join(sorted({*vision.settings, *vision.ALIASES}))
            problem = "cannot change" if name in current else "has no key"
            raise ValueError(f"{problem} {key[:60]!r} for this model. Its keys are {known}")
        checked = _checked(key, value, vision.settings[name])
        outer, _, inner = name.partition(".")
        stated[outer] = {**stated[outer], inner: checked} if inner else checked
    return type(processor).from_dict(stated)


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Name an image's nested key `outer.inner`, so that it can change without its siblings."""
    scoped = settings.get("images_kwargs")
    if isinstance(scoped, dict):
        settings = {key: x for key, x in settings.items() if key != "images_kwargs"} | scoped
    for key, value in settings.items():
        if key in _NO_EFFECT or key in _VIDEO_ONLY:
            continue
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value


def _object(key: str, value: Any) -> dict[str, Any]:
    return _checked(key, value, dict[str, Any] | None) or {}


def _checked(key: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"has a wrong {key!r}: {error}") from None


def _check_keys(stated: Set[str], known: Collection[str], where: str = "") -> None:
    if unknown := stated - {*known}:
        listed = ", ".join(sorted(known)) or "none"
        raise ValueError(f"has no key {min(unknown)[:60]!r}{where}. The keys there are {listed}")
