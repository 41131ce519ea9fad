"""The engine's view of media: crops for an encoder, and their places in a prompt.

Images, video and audio all become crops. From here on they share one path: the memory budget, the
prefix cache's hashes, the encoder's cache and budget, and the transport to the ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from safetensors.numpy import save


class Crop(Struct, frozen=True, gc=False):
    """What an encoder takes at once: an image or one of its tiles, a video's frames, or a clip."""

    inputs: bytes
    """The encoder's arguments as a safetensors file, with pixel values in uint8."""
    digest: bytes
    """A hash of `inputs`, `time` and the client's cache scope, which the caches use as a key."""
    grid: tuple[int, int]
    """The number of rows and columns of the crop's tokens."""
    is_whole: bool
    """Whether the crop's tokens attend bidirectionally, and so must be prefilled in one step."""
    flops: int = 0
    """An estimate of the encoder's work for this crop."""
    time: int | None = None
    """For M-RoPE, if the crop continues the one before it: its temporal position in their video."""

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


def make_crop(
    arrays: Mapping[str, NDArray[Any]],
    scope: str,
    grid: tuple[int, int],
    flops: int,
    is_whole: bool = False,
    time: int | None = None,
) -> Crop:
    """Serialize and hash an encoder's arguments. `scope` is the client's cache scope."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    # The shared arena stores whole 32-bit words.
    padding = np.zeros(-sum(array.nbytes for array in contiguous.values()) % 4, np.uint8)
    inputs = save(contiguous | {"padding": padding})
    digest = sha256(sha256(inputs).digest() + f"{time} {scope}".encode()).digest()
    return Crop(inputs, digest, grid, is_whole, flops, time)


class MediaSpan(Struct, frozen=True, gc=False):
    """Consecutive placeholder tokens of a prompt, whose embeddings come from one crop.

    A crop has several spans if the model puts other tokens between its rows.
    """

    start: int
    end: int
    crop: Crop
    first: int
    """The index, among the crop's embeddings, of the one for the token at `start`."""


def distinct_crops(spans: Iterable[MediaSpan]) -> Iterable[Crop]:
    return {span.crop.digest: span.crop for span in spans}.values()


def spans_within(spans: Sequence[MediaSpan], start: int, end: int) -> Sequence[MediaSpan]:
    """Return the spans that overlap the token range from `start` to `end`."""
    first = bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect_left(spans, end, key=lambda span: span.start)]
