"""Liquid's vision encoders. LFM2-VL tiles a large image, and LFM3-VL takes Qwen's patches."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from aioinfer.config.fields import Count
from aioinfer.models.hf_config import Positive
from aioinfer.models.pillow_processor import PillowProcessor
from aioinfer.models.qwen_vl import QwenVision
from aioinfer.models.vision import Cut, Process, Vision, up_to

_MAX_TILES = 64
_MAX_CROP_TOKENS = 1024


class Tiling(NamedTuple):
    tiles: list[list[NDArray[np.uint8]]]
    """The patches of each tile, row by row. An image that is not split has no tiles."""
    whole: NDArray[np.uint8] | None
    """The patches of the whole image, which beside tiles is their thumbnail."""


class Lfm2Processor(PillowProcessor, kw_only=True):
    resample: int = Resampling.BILINEAR.value
    downsample_factor: Count = 2
    encoder_patch_size: Count = 16
    min_image_tokens: Count = 64
    max_image_tokens: Count = 256
    do_image_splitting: bool = True
    max_pixels_tolerance: Positive = 2.0
    tile_size: Count = 512
    min_tiles: Count = 2
    max_tiles: Annotated[int, Meta(ge=1, le=_MAX_TILES)] = 10
    use_thumbnail: bool = True

    @property
    def _token_side(self) -> int:
        return self.encoder_patch_size * self.downsample_factor

    def cut(self, image: Image) -> Tiling:
        patch = self.encoder_patch_size
        whole = self.patches(image, *self._whole_size(*image.size), patch)
        if not self._is_split(*image.size):
            return Tiling([], whole)
        columns, rows = self._grid(*image.size)
        patches = self.patches(image, columns * self.tile_size, rows * self.tile_size, patch)
        tiles = [np.split(row, columns, 1) for row in np.split(patches, rows)]
        if rows * columns == 1:
            return Tiling([], tiles[0][0])
        return Tiling(tiles, whole if self.use_thumbnail else None)

    def _whole_size(self, width: int, height: int) -> tuple[int, int]:
        """The nearest size in whole tokens, scaled to lie within the two bounds on tokens."""
        side = self._token_side
        tokens = [max(1, round(edge / side)) for edge in (width, height)]
        if math.prod(tokens) > self.max_image_tokens:
            excess = math.sqrt(width * height / (self.max_image_tokens * side**2))
            tokens = [max(1, math.floor(edge / excess / side)) for edge in (width, height)]
        elif math.prod(tokens) < self.min_image_tokens:
            growth = math.sqrt(self.min_image_tokens * side**2 / (width * height))
            tokens = [math.ceil(edge * growth / side) for edge in (width, height)]
        return tokens[0] * side, tokens[1] * side

    def _is_split(self, width: int, height: int) -> bool:
        side = self._token_side
        edges = (max(self.encoder_patch_size, round(x / side) * side) for x in (width, height))
        is_large = math.prod(edges) > self.max_image_tokens * side**2 * self.max_pixels_tolerance
        return is_large and self.do_image_splitting and self.max_tiles > 1

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows with the nearest aspect ratio.

        Of equally near grids, this is the largest that the image fills more than half of.
        """
        grids = [
            (columns, count // columns)
            for count in range(self.min_tiles, self.max_tiles + 1)
            for columns in range(1, count + 1)
            if count % columns == 0
        ]
        if not grids:
            raise ValueError("min_tiles is above max_tiles")
        errors = [abs(width / height - columns / rows) for columns, rows in grids]
        nearest = [grid for grid, error in zip(grids, errors, strict=True) if error == min(errors)]
        filled = [x for x in nearest if 2 * width * height > math.prod(x) * self.tile_size**2]
        return filled[-1] if filled else nearest[0]


class Lfm2Vision(Vision):
    MODULES = ("vision_tower", "multi_modal_projector")
    PROCESSOR = Lfm2Processor

    @property
    def settings(self) -> dict[str, Any]:
        return (
            super().settings
            | dict.fromkeys(("do_image_splitting", "use_thumbnail"), bool)
            | dict.fromkeys(("min_image_tokens", "max_image_tokens"), up_to(_MAX_CROP_TOKENS))
            | dict.fromkeys(("min_tiles", "max_tiles"), up_to(_MAX_TILES))
        )

    @property
    def largest(self) -> tuple[int, int]:
        return _MAX_CROP_TOKENS, self.config.downsample_factor**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        tiling: Tiling = process()
        labelled = [
            (f"<|img_row_{row}_col_{column}|>", self._cut(tile))
            for row, tiles in enumerate(tiling.tiles, 1)
            for column, tile in enumerate(tiles, 1)
        ]
        if tiling.whole is not None:
            labelled.append(("<|img_thumbnail|>" if labelled else "", self._cut(tiling.whole)))
        text = "".join(label + self.image_token * (x.rows * x.columns) for label, x in labelled)
        return f"<|image_start|>{text}<|image_end|>", [cut for _, cut in labelled]

    def _cut(self, patches: NDArray[np.uint8]) -> Cut:
        rows, columns = patches.shape[:2]
        factor = self.config.downsample_factor
        if rows * columns > _MAX_CROP_TOKENS * factor**2:  # A side has at least one token.
            raise ValueError("its aspect ratio is too extreme")
        inputs = {
            "pixel_values": patches.reshape(1, rows * columns, -1),
            "spatial_shapes": np.array([[rows, columns]]),
            "pixel_attention_mask": np.ones((1, rows * columns), np.int32),
        }
        return Cut(inputs, rows // factor, columns // factor)

    def by_channel(self, values: NDArray[np.float32], pixels: NDArray[Any]) -> NDArray[np.float32]:
        return np.tile(values, pixels.shape[-1] // 3)


class Lfm3Vision(QwenVision):
    MODULES = ("vision_tower", "multi_modal_projector")
    MROPE = False

    @property
    def global_layers(self) -> int:
        return sum(kind != "conv" for kind in self.config.vision_config.layer_types)
