"""Takes images, video and audio that are Python objects, in the forms that vLLM takes.

An image or a recording becomes an uncompressed file, and then goes the way of any other file.
"""

import asyncio
import io
import os
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from msgspec.structs import replace
from numpy.typing import NDArray

from aioinfer.errors import RequestError
from aioinfer.library.keywords import check_keywords
from aioinfer.multimodal.video import Frames
from aioinfer.specs.audio import SAMPLE_RATE
from aioinfer.specs.media import MODALITIES, Modality
from aioinfer.text.chat import Conversation, MediaItem

_FIELD = "multi_modal_data"
_OBJECT_PARTS: dict[str, Modality] = {"image_pil": "image", **{x: x for x in MODALITIES}}
"""The content parts that hold an object, under a key named as their type is."""
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_USUAL_FPS = 2.0
_READING = threading.Lock()  # Pillow reads a file when it is first used, and prompts share images


def items_of(data: object) -> list[MediaItem]:
    """List a prompt's `multi_modal_data`. Each kind has one item or a list of them."""
    if not isinstance(data, Mapping):
        raise RequestError(f'`{_FIELD}` must be a dict, such as {{"image": ...}}.', _FIELD)
    check_keywords(data, MODALITIES)
    return [
        _item(modality, each)
        for modality in MODALITIES
        if (given := data.get(modality)) is not None
        for each in (given if _is_several(modality, given) else [given])
    ]


def lift_objects(messages: Any, held: dict[str, MediaItem]) -> Any:
    """Return messages in which each part with an object has a URL, which `held` maps to it."""

    def lifted(part: Any) -> Any:
        if isinstance(part, Mapping):
            for key, modality in _OBJECT_PARTS.items():
                if part.get("type", key) == key and part.get(key) is not None:
                    held[url := f"object:{len(held)}"] = _item(modality, part[key])
                    return {"type": f"{modality}_url", f"{modality}_url": url}
        return part

    def has_parts(message: Any) -> bool:
        return isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)

    if not isinstance(messages, list | tuple):
        return messages
    return [{**x, "content": [*map(lifted, x["content"])]} if has_parts(x) else x for x in messages]


async def with_objects(conversation: Conversation, held: Mapping[str, MediaItem]) -> Conversation:
    """Put what `lift_objects` took out into the conversation, ready to be processed."""
    messages = []
    for message in conversation.messages:
        items = (replace(held.get(item.url, item), at=item.at) for item in message.media)
        messages.append(replace(message, media=await converted(items)))
    return replace(conversation, messages=messages)


async def converted(items: Iterable[MediaItem]) -> list[MediaItem]:
    """Turn each item's object into a file's bytes, or into a video's `Frames`."""
    return [x if x.data is None else await asyncio.to_thread(_convert, x) for x in items]


def _item(modality: Modality, given: Any) -> MediaItem:
    if isinstance(given, str):
        return MediaItem(given, modality=modality)
    return MediaItem("", modality=modality, data=given)


def _is_several(modality: Modality, given: Any) -> bool:
    """A list is one item if it holds a recording's samples, or a video's frames."""
    if modality == "image" and getattr(given, "ndim", None) == 4:
        return True
    if not isinstance(given, list):
        return False
    first = given[0] if given else None
    if modality == "video":
        return not (isinstance(first, PIL.Image.Image) or getattr(first, "ndim", None) == 3)
    return modality == "image" or not isinstance(first, Real)


def _convert(item: MediaItem) -> MediaItem:
    given = item.data
    try:
        if isinstance(given, bytes | os.PathLike):
            return replace(
                item, data=given if isinstance(given, bytes) else Path(given).read_bytes()
            )
        convert = {"image": _png, "video": _frames, "audio": _wav}[item.modality]
        return replace(item, data=convert(given))
    except (OSError, TypeError, ValueError, struct.error) as error:
        message = f"The {item.modality}, a {type(given).__name__}, cannot be used: {error}."
        raise RequestError(message, _FIELD) from None


def _array(given: Any) -> NDArray[Any]:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)


def _picture(given: Any) -> PIL.Image.Image:
    """An array has its channels last or first."""
    if isinstance(given, PIL.Image.Image):
        with _READING:
            return given.copy()
    pixels = _array(given)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise TypeError("a picture must be a PIL image, or uint8 pixels of 2 or 3 dimensions")
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _png(given: Any) -> bytes:
    picture = _picture(given)
    own = picture if picture.mode in _PNG_MODES else picture.convert("RGB")
    own.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _wav(given: Any) -> bytes:
    """`given` is samples between -1 and 1, or a pair of those and their rate."""
    samples, rate = given if isinstance(given, tuple) else (given, None)
    samples = _array(samples)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise TypeError("samples must be floats, in 1 dimension or with one for channels")
    mono = samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))
    data = mono.astype("<f4").tobytes()
    rate = round(rate or SAMPLE_RATE)
    float_mono = struct.pack("<HHIIHH", 3, 1, rate, 4 * rate, 4, 32)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", float_mono) + _chunk(b"data", data))


def _chunk(name: bytes, content: bytes) -> bytes:
    return name + struct.pack("<I", len(content)) + content


def _frames(given: Any) -> Frames:
    """`given` is a video's frames, or a pair of those and transformers' metadata as a dict.

    As in vLLM, the frames count as sampled already, unless the metadata has `do_sample_frames`.
    """
    frames, metadata = given if isinstance(given, tuple) else (given, None)
    stated = dict(metadata or {})
    pictures = [_picture(frame).convert("RGB") for frame in frames]
    fps = float(stated.get("fps") or _USUAL_FPS)
    if not (pictures and 0 < fps < np.inf):
        raise ValueError("it needs frames, and a positive `fps`")
    if stated.get("do_sample_frames"):
        return Frames(dict(enumerate(pictures)), len(pictures), fps, is_sampled=False)
    listed: Sequence[int] | None = stated.get("frames_indices")
    indices = range(len(pictures)) if listed is None else [*map(int, listed)]
    if len(indices) != len(pictures) or [*indices] != sorted({*indices}) or indices[0] < 0:
        raise ValueError("`frames_indices` must have an ascending number for each frame")
    total = max(int(stated.get("total_num_frames") or 0), indices[-1] + 1)
    return Frames(dict(zip(indices, pictures, strict=True)), total, fps, is_sampled=True)
