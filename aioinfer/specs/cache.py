"""What a layer keeps of a sequence between steps, in plain numbers. Types have torch's names."""

from math import prod

from msgspec import Struct

from aioinfer.base.units import ITEM_BYTES


class PagedSpec(Struct, frozen=True, tag="paged"):
    """An entry for each token, such as its key and value, kept in blocks."""

    shape: tuple[int, ...]
    dtype: str
    window: int | None = None
    """A token reads only the entries that are fewer than this many positions before it."""

    @property
    def nbytes(self) -> int:
        """Of one token."""
        return prod(self.shape) * ITEM_BYTES[self.dtype]


class StateSpec(Struct, frozen=True, tag="state"):
    """A recurrent state, which is equally large after any number of tokens."""

    tensors: tuple[tuple[tuple[int, ...], str], ...]
    """Each one's shape and type."""

    @property
    def nbytes(self) -> int:
        """Of one sequence."""
        return sum(prod(shape) * ITEM_BYTES[dtype] for shape, dtype in self.tensors)


CacheSpec = PagedSpec | StateSpec
