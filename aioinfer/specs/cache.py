"""What a layer caches for a sequence between steps. A dtype is a string with torch's name."""

from math import prod

from msgspec import Struct

from aioinfer.base.units import ITEM_BYTES


class PagedSpec(Struct, frozen=True, tag="paged"):
    """A paged cache with one entry for each token, such as the token's key and value."""

    shape: tuple[int, ...]
    dtype: str
    window: int | None = None
    """The sliding window: a token attends to entries fewer than this many positions before it."""

    @property
    def nbytes(self) -> int:
        """The bytes for one token."""
        return prod(self.shape) * ITEM_BYTES[self.dtype]


class StateSpec(Struct, frozen=True, tag="state"):
    """A recurrent state, which is equally large after any number of tokens."""

    tensors: tuple[tuple[tuple[int, ...], str], ...]
    """The shape and the dtype of each tensor in the state."""

    @property
    def nbytes(self) -> int:
        """The bytes for one sequence."""
        return sum(prod(shape) * ITEM_BYTES[dtype] for shape, dtype in self.tensors)


CacheSpec = PagedSpec | StateSpec
