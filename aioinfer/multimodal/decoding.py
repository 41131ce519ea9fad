"""Decodes an image file into RGB pixels, within limits on its size and cost."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from aioinfer.loader.media_settings import WHITE, Color
from aioinfer.multimodal.errors import MediaError

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
"""The limit of JPEG and GIF. Pillow needs dozens of bytes for each row, however narrow it is."""
MAX_SCANS = 1000
"""A progressive JPEG has about ten scans, and each is a pass over the whole picture."""
_USUAL_SCANS = 32
_START_OF_SCAN = b"\xff\xda"
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    AttributeError,
    struct.error,
)
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels"


def decoding_cost(data: bytes) -> int:
    """Estimate the work of decoding, in pixels. Raises MediaError for an image past a limit."""
    with _opened(data) as image:
        scans = data.count(_START_OF_SCAN) if image.format in ("JPEG", "MPO") else 1
        if scans > MAX_SCANS:
            raise MediaError(f"is a JPEG of more than {MAX_SCANS:,} scans")
        return max(len(data), image.width * image.height * (1 + scans // _USUAL_SCANS))


def decode(data: bytes, background: Color = WHITE) -> Image.Image:
    """Return the first frame in RGB, rotated by its EXIF data and laid over `background`."""
    with _opened(data) as image:
        image.load()
        with suppress(*_PILLOW_ERRORS):  # damaged EXIF data does not spoil the pixels
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            values = np.asarray(image)
            clear = image.info.get("transparency")
            image = Image.fromarray((values >> 8).astype(np.uint8))
            if clear is not None:
                image.putalpha(Image.fromarray(values != clear))
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, background)
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open an image by reading only its header. Pillow's errors in the block become MediaError."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise MediaError(_TOO_LARGE)
        if max(image.size) > MAX_SIDE:
            raise MediaError(f"has a side of more than {MAX_SIDE:,} pixels")
        yield image
    except UnidentifiedImageError:
        raise MediaError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise MediaError(_TOO_LARGE) from None
    except _PILLOW_ERRORS as error:
        raise MediaError(f"is damaged ({str(error)[:100]})") from None
