"""A file's bytes as the RGB picture that a person would see."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from aioinfer.multimodal.sources import ImageError

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels"


def decode(data: bytes) -> Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)  # which reads only the header
        if opened.width * opened.height > MAX_PIXELS:
            raise ImageError(_TOO_LARGE)
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise ImageError(f"is damaged ({str(error)[:100]})") from None
