"""Image processors for the families whose processor in transformers needs torchvision.

Each has the part of that processor's interface that the server uses, and the same settings.
"""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL.Image import Image


class PillowProcessor(Struct, kw_only=True):
    """Resizes and cuts an image. The ranks rescale and normalize it, as these fields say."""

    resample: int
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5

    @classmethod
    def from_dict(cls, stated: dict[str, Any]) -> Self:
        return msgspec.convert({key: x for key, x in stated.items() if x is not None}, cls)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def to_json_string(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def valid_kwargs(self) -> type[Self]:
        return type(self)

    def __call__(self, images: Sequence[Image], **_: bool) -> Any:
        [image] = images
        return self.cut(image)

    def cut(self, image: Image) -> Any:
        raise NotImplementedError

    def patches(self, image: Image, width: int, height: int, size: int) -> NDArray[np.uint8]:
        """Resize an image, and return its square patches as [rows, columns, size, size, 3]."""
        pixels = np.asarray(image.resize((width, height), self.resample))
        return pixels.reshape(height // size, size, width // size, size, 3).swapaxes(1, 2)
