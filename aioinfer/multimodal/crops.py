"""An image as the engine knows it: crops for the tower, and where their features go."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from msgspec import Struct


class Crop(Struct, frozen=True, gc=False):
    """An image, or a tile of one, that the tower encodes by itself."""

    inputs: bytes
    """The tower's arguments as a safetensors file, with a byte for each pixel's value."""
    digest: bytes
    grid: tuple[int, int]
    """Its rows and columns of tokens."""
    is_whole: bool
    """Its tokens attend to each other both ways, so they must share a step."""
    flops: int = 0
    """An estimate of the tower's arithmetic."""

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class ImageSpan(Struct, frozen=True, gc=False):
    """A run of a prompt's tokens, which take a crop's features from the `first` on."""

    start: int
    end: int
    crop: Crop
    first: int


def spans_within(spans: Sequence[ImageSpan], start: int, end: int) -> Sequence[ImageSpan]:
    """Those that have a token in that range."""
    first = bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect_left(spans, end, key=lambda span: span.start)]
