"""What a layer caches for a sequence between steps. A dtype is a string with torch's name."""

from math import prod

from msgspec import Struct

from aioinfer.base.units import ITEM_BYTES
from aioinfer.specs.parallel import UNSHARDED, Shard


class PagedSpec(Struct, frozen=True, tag="paged"):
    """A paged cache of entries, such as a token's key and value."""

    shape: tuple[int, ...]
    dtype: str
    window: int | None = None
    """The sliding window: a token attends to entries fewer than this many positions before it."""
    tokens_per_entry: int = 1
    """A power of two. A compressed cache has one entry for each run of this many tokens.

    An entry lies in the block of its last token, and exists once that token has been computed.
    `layers/compressor.py` keeps the tokens of the unfinished entry.
    """
    shard: Shard = UNSHARDED
    """The entries of each block that this rank holds, under decode context parallelism."""
    encoder_tokens: int = 0
    """If set, the cache is for cross-attention, and holds this many of an encoder's tokens."""

    @property
    def nbytes(self) -> int:
        """The bytes of one entry."""
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    def block_bytes(self, block_size: int) -> int:
        return self.nbytes * entries_per_block(block_size, self.tokens_per_entry, self.shard)


class StateSpec(Struct, frozen=True, tag="state"):
    """A recurrent state, which is equally large after any number of tokens."""

    tensors: tuple[tuple[tuple[int, ...], str], ...]
    """The shape and the dtype of each tensor in the state."""

    @property
    def nbytes(self) -> int:
        """The bytes for one sequence."""
        return sum(prod(shape) * ITEM_BYTES[dtype] for shape, dtype in self.tensors)


CacheSpec = PagedSpec | StateSpec


def entries_per_block(block_size: int, tokens_per_entry: int, shard: Shard = UNSHARDED) -> int:
    """Where an entry spans several blocks, each has room for it, and only the last one holds it."""
    return max(1, block_size // (tokens_per_entry * shard.size))
