"""The engine's view of an image: crops for the vision encoder, and their places in a prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from msgspec import Struct


class Crop(Struct, frozen=True, gc=False):
    """An image, or one tile of an image, that the vision encoder processes as a unit."""

    inputs: bytes
    """The vision encoder's arguments as a safetensors file, with pixel values in uint8."""
    digest: bytes
    """A hash of `inputs` and the client's cache scope. The encoder and prefix caches use it."""
    grid: tuple[int, int]
    """The number of rows and columns of the crop's tokens."""
    is_whole: bool
    """Whether the crop's tokens attend bidirectionally, and so must be prefilled in one step."""
    flops: int = 0
    """An estimate of the vision encoder's work for this crop."""

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class ImageSpan(Struct, frozen=True, gc=False):
    """Consecutive placeholder tokens of a prompt, whose embeddings come from one crop.

    A crop has several spans if the model puts other tokens between its rows.
    """

    start: int
    end: int
    crop: Crop
    first: int
    """The index, among the crop's embeddings, of the one for the token at `start`."""


def distinct_crops(spans: Iterable[ImageSpan]) -> Iterable[Crop]:
    return {span.crop.digest: span.crop for span in spans}.values()


def spans_within(spans: Sequence[ImageSpan], start: int, end: int) -> Sequence[ImageSpan]:
    """Return the spans that overlap the token range from `start` to `end`."""
    first = bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect_left(spans, end, key=lambda span: span.start)]
