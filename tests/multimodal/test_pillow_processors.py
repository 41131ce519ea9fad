"""The processors that stand in for those of transformers which need torchvision."""

import numpy as np
import pytest
import transformers

from aioinfer.models.lfm_vl import Lfm2Processor
from aioinfer.models.muse_glimmer import MuseProcessor
from tests.multimodal.making import picture

# For an image's width and height, what transformers 5.27's processors give by default: LFM2-VL's
# rows and columns of tiles and of the whole image's patches, and Muse Glimmer's of tokens.
RECORDED = {
    (1, 1): ((1, 1), (16, 16), (1, 1)),
    (100, 100): ((1, 1), (16, 16), (4, 4)),
    (640, 480): ((1, 1), (26, 36), (17, 23)),
    (750, 750): ((2, 2), (32, 32), (27, 27)),
    (1200, 1200): ((3, 3), (32, 32), (43, 43)),
    (1920, 1080): ((2, 4), (24, 42), (39, 69)),
    (300, 2500): ((8, 1), (92, 10), (90, 11)),
    (3000, 9): ((1, 1), (2, 188), (1, 108)),
}


@pytest.mark.parametrize("size", RECORDED)
def test_sizes_are_those_of_transformers(size):
    image = picture(1, 1).resize(size)
    tiles, whole = Lfm2Processor().cut(image)
    grid = (len(tiles), len(tiles[0])) if tiles else (1, 1)
    assert (grid, whole.shape[:2], MuseProcessor().cut(image)[1:]) == RECORDED[size]


@pytest.mark.parametrize("size", [(90, 50), (700, 1100)])
def test_pixels_are_those_of_transformers(size):
    """torchvision's resampling rounds otherwise than Pillow's."""
    pytest.importorskip("torchvision")
    image = picture(*size)
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    theirs = transformers.Lfm2VlImageProcessor()([image], **raw)
    tiles, whole = Lfm2Processor().cut(image)
    crops = [*(tile for row in tiles for tile in row), whole]
    for crop, pixels, mask in zip(
        crops, theirs.pixel_values, theirs.pixel_attention_mask, strict=True
    ):
        np.testing.assert_allclose(crop.reshape(-1, 768).astype(int), pixels[mask == 1], atol=2)
    theirs = transformers.MuseGlimmerImageProcessor()([image], **raw)
    ours = MuseProcessor().cut(image).inputs
    assert ours["image_grid_thw"].tolist() == theirs.image_grid_thw.tolist()
    np.testing.assert_allclose(ours["pixel_values"].astype(int), theirs.pixel_values, atol=2)
