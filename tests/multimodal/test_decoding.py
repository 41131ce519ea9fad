"""Image files with flaws that an image viewer passes over."""

import io

import numpy as np
import pytest
from PIL import Image

from aioinfer.multimodal.decoding import decode


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0not a TIFF header"])
def test_exif_data_that_cannot_be_read_is_ignored(kind, exif):
    image = Image.new("RGB", (6, 4), "red")
    assert decode(saved(image, kind, exif=exif)).tobytes() == decode(saved(image, kind)).tobytes()


def test_the_transparent_value_of_16_bit_grey_becomes_white():
    image = Image.fromarray(np.array([[0x8000, 0x8001]], np.uint16))
    decoded = decode(saved(image, "PNG", transparency=0x8000))
    assert np.asarray(decoded).tolist() == [[[255] * 3, [128] * 3]]
