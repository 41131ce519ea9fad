"""One sequence's block table in each kind of cache group: full, windowed and recurrent.

Column `i` stands for the sequence's `i`th run of `block_size` tokens. Lengths are in such blocks
unless they are said to be in tokens.
"""

from collections.abc import Callable, Collection

from aioinfer.engine.kv_cache.pool import ON_HOST, Block, BlockPool
from aioinfer.specs.messages import Limits

BlockHash = Callable[[int], int]
"""From a column to what stands for all of the sequence's tokens to the end of it."""


class BlockTable:
    """Full attention's, which keeps every block, and takes all of a prompt's at admission."""

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        self.blocks: dict[int, Block] = {}
        """By column. Until `admit`, these are the last hit's, and are not held."""
        self._pool = pool
        self._limits = limits
        self._block_size = limits.block_size
        self._group = group
        self._hash_of = hash_of
        self._end = 0  # columns from here on have yet to be allocated
        self._offered = 0  # and from here on, to be offered to the prefix cache
        self._prompt_tokens = 0
        self._reuse_points: Collection[int] = ()

    @property
    def capacity(self) -> int:
        """A decode that ends within so many tokens, and has no drafts, changes nothing here."""
        return self._end * self._block_size

    def longest_hit(self, most: int) -> int:
        """The longest prefix, of at most that length, that this group could resume from."""
        self.blocks = {}
        for column in range(most):
            if (block := self._cached(column)) is None:
                return column
            self.blocks[column] = block
        return most

    def is_hit_ready(self) -> bool:
        """Whether the step being planned may read the hit."""
        return True  # a layer writes all of a step's entries before it reads any

    def demand(self, hit: int, tokens: int) -> int:
        """How many more blocks are held, at most, while a prompt of so many tokens is computed."""
        peak = self._limits.peak_blocks(self._group, tokens, hit)
        return peak - sum(block.ref_count > 0 for block in self.blocks.values())

    def admit(self, hit: int, tokens: int, reuse_points: Collection[int]) -> None:
        """`reuse_points` are the prefixes that later prompts are likely to resume from."""
        for block in self.blocks.values():
            if block.id != ON_HOST:
                self._pool.acquire(block)
        self._end = self._offered = hit
        self._prompt_tokens, self._reuse_points = tokens, reuse_points

    def restore(self) -> None:
        """Fetch what the host has of the hit, once every group holds what the device has."""
        for column, block in self.blocks.items():
            if block.id == ON_HOST:
                self.blocks[column] = self._pool.restore(block)

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk of the prompt should stop, if it may reach `end`. All in tokens."""
        return end

    def missing(self, start: int, end: int) -> int:
        """How many blocks it lacks to compute these tokens."""
        return max(0, -(-max(end, self._prompt_tokens) // self._block_size) - self._end)

    def allocate(self, start: int, end: int, missing: int) -> list[Block]:
        self._end += missing
        return [self._allocate(column) for column in range(self._end - missing, self._end)]

    def cache_full_blocks(self, full: int) -> None:
        while (column := self._offered) < full:
            if (block := self.blocks.get(column)) is not None:
                self._pool.cache(block, self._hash_of(column))
            self._offered += 1

    def free_before(self, position: int) -> None:
        """Release what no token from this position on will read."""

    def release(self) -> None:
        for block in reversed(self.blocks.values()):  # a prefix outlasts its continuations
            self._pool.release(block)
            self._pool.offload(block)

    def _cached(self, column: int) -> Block | None:
        return self._pool.cached(self._group, column, self._hash_of(column))

    def _allocate(self, column: int) -> Block:
        block = self.blocks[column] = self._pool.allocate(self._group, column)
        return block


class SlidingWindowTable(BlockTable):
    """Allocates chunk by chunk, and frees what the window has passed.

    A hit needs only the window's blocks before its end. Those before a reuse point stay cached as
    long as the sequence's other blocks. The rest are the first to be evicted.
    """

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        super().__init__(pool, limits, group, hash_of)
        self._tail = limits.window_blocks(group)
        self._kept: list[Block] = []

    @property
    def capacity(self) -> int:
        holds_a_chunk = len(self.blocks) > self._tail + 2
        return 0 if holds_a_chunk else self._end * self._block_size

    def longest_hit(self, most: int) -> int:
        found: dict[int, Block] = {}
        length = column = most
        while (column := column - 1) >= max(0, length - self._tail):
            if (block := self._cached(column)) is None:
                length, found = column, {}
            else:
                found[column] = block
        self.blocks = dict(reversed(found.items()))
        return length

    def missing(self, start: int, end: int) -> int:
        return max(0, -(-end // self._block_size) - self._end)

    def free_before(self, position: int) -> None:
        """The window counts from the block's start, where a later hit could end."""
        for column in range(
            self._end - len(self.blocks), position // self._block_size - self._tail
        ):
            self._pool.release(block := self.blocks.pop(column))
            if any(point - self._tail <= column < point for point in self._reuse_points):
                self._kept.append(block)
                self._pool.offload(block)
            else:
                self._pool.evict_first(block)

    def release(self) -> None:
        super().release()
        for block in reversed(self._kept):
            self._pool.evict_last(block)
            self._pool.offload(block)


class RecurrentTable(BlockTable):
    """A block holds one state. A sequence has a working state, and one more for each draft.

    A block in column `i` is a snapshot. The token that ends the column writes its state there,
    and the next token reads it there, so neither taking nor restoring a snapshot copies anything,
    and one that a wrong draft wrote is written again, as its keys would be.

    Snapshots are taken, if there is room, wherever a chunk or a decode ends a column. Those at
    reuse points stay cached as long as the sequence's other blocks, and so does the latest, which
    is then the reply's end. The rest are the first to be evicted.
    """

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        super().__init__(pool, limits, group, hash_of)
        self._first_state = limits.first_state_column
        self._states = 0  # the working state and those of drafts
        self._written = 1  # how many the last step wrote: only the device knows which is right
        self._kept: list[Block] = []
        self._latest: Block | None = None

    @property
    def capacity(self) -> int:
        return 0 if len(self.blocks) > 1 else (self._end + 1) * self._block_size - 1

    def longest_hit(self, most: int) -> int:
        self.blocks = {}
        for column in reversed(range(most)):
            if (block := self._cached(column)) is not None:
                self.blocks[column] = block
                return column + 1
        return 0

    def is_hit_ready(self) -> bool:
        return all(block.step < self._pool.step for block in self.blocks.values())

    def demand(self, hit: int, tokens: int) -> int:
        """The working state, the hit, and a first snapshot."""
        return 2 + sum(block.ref_count == 0 for block in self.blocks.values())

    def chunk_end(self, start: int, end: int) -> int:
        """A chunk yields only its last token's state, so it stops where a snapshot is wanted."""
        size = self._block_size
        stops = [point * size for point in self._reuse_points]
        if stops and end < self._prompt_tokens:
            stops.append(end // size * size)
        return min((stop for stop in stops if start < stop < end), default=end)

    def missing(self, start: int, end: int) -> int:
        return max(0, self._states_of(start, end) - self._states)

    def allocate(self, start: int, end: int, missing: int) -> list[Block]:
        first = self._first_state + self._states
        new = [self._allocate(column) for column in range(first, first + missing)]
        self._states += missing
        self._written = self._states_of(start, end)
        # A column is decided once, before any step can reach its end.
        for column in range(self._end, end // self._block_size):
            has_state = (column + 1) * self._block_size > end - self._written
            if has_state and self._reuse_points and self._pool.has_room_for_one(self._group):
                new.append(self._allocate(column))
            self._end += 1
        return new

    def free_before(self, position: int) -> None:
        while self._states > self._written:
            self._states -= 1
            self._pool.release(self.blocks.pop(self._first_state + self._states))
        for column in [each for each in self.blocks if each < (position - 1) // self._block_size]:
            self._pool.release(block := self.blocks.pop(column))
            if column + 1 in self._reuse_points:
                self._kept.append(block)
                self._pool.offload(block)
                continue
            if self._latest is not None:
                self._pool.evict_first(self._latest)
            self._latest = block

    def release(self) -> None:
        super().release()
        for block in filter(None, [self._latest, *reversed(self._kept)]):
            self._pool.evict_last(block)
            self._pool.offload(block)

    def _states_of(self, start: int, end: int) -> int:
        """How many states the step of these tokens yields."""
        return end - start if start >= self._prompt_tokens else 1
