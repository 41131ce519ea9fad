"""One sequence's block table in each kind of KV cache group: full, sliding window, recurrent.

Column `i` of a table covers the sequence's `i`th run of `block_size` tokens. The lengths of hits
and prefixes are in blocks. `start`, `end`, `position` and `tokens` are in tokens.
"""

from collections.abc import Callable, Collection
from typing import ClassVar

from aioinfer.engine.kv_cache.offload import BlockKey
from aioinfer.engine.kv_cache.pool import ON_DISK, ON_HOST, Block, BlockPool
from aioinfer.specs.messages import Limits

BlockHash = Callable[[int], int]
"""Maps a column to the hash of the sequence's prefix that ends with that column."""


class BlockTable:
    """The table for full attention. It keeps every block, and reserves a whole prompt's at once."""

    needs_whole_prefix: ClassVar[bool] = True
    """Whether a hit needs every block of its prefix, and not only blocks near its end."""

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        self.blocks: dict[int, Block] = {}
        """Blocks by column. Until `admit`, these are the latest hit's blocks, and are not held."""
        self.on_disk: Collection[BlockKey] = ()
        """Blocks that `longest_hit` counts although no memory holds them, to plan a read."""
        self.reach = 1
        """Unless the table `needs_whole_prefix`, the blocks that a hit needs before its end."""
        self.is_protected = False
        """Whether the table's new blocks are protected from scans."""
        self._pool = pool
        self._limits = limits
        self._block_size = limits.block_size
        self._group = group
        self._hash_of = hash_of
        self._end = 0  # the first column that has not been allocated
        self._offered = 0  # the first column that has not been offered to the prefix cache
        self._prompt_tokens = 0
        self._reuse_points: Collection[int] = ()

    @property
    def capacity(self) -> int:
        """The length, in tokens, up to which a decode without drafts leaves the table as it is."""
        return self._end * self._block_size

    def longest_hit(self, max_blocks: int) -> int:
        """The longest cached prefix, of at most `max_blocks`, that this group can resume from."""
        self.blocks = {}
        for column in range(max_blocks):
            if (block := self._cached(column)) is None:
                return column
            self.blocks[column] = block
        return max_blocks

    def is_hit_ready(self) -> bool:
        """Whether the step being planned may read the hit."""
        return True  # a layer writes all of a step's keys and values before it reads any

    def demand(self, hit: int, tokens: int) -> int:
        """The peak number of additional blocks held while a prompt of `tokens` is computed."""
        peak = self._limits.peak_blocks(self._group, tokens, hit)
        return peak - sum(block.ref_count > 0 for block in self.blocks.values())

    def admit(self, hit: int, tokens: int, reuse_points: Collection[int]) -> None:
        """Hold the hit's blocks. Later prompts are likely to resume from the `reuse_points`."""
        for block in self.blocks.values():
            if block.id != ON_HOST:
                self._pool.acquire(block)
        self._end = self._offered = hit
        self._prompt_tokens = tokens
        self._reuse_points = reuse_points

    def restore(self) -> None:
        """Load the hit's offloaded blocks. Admit all groups first, since loading can evict."""
        for column, block in self.blocks.items():
            if block.id == ON_HOST:
                self.blocks[column] = self._pool.restore(block)

    def chunk_end(self, start: int, end: int) -> int:
        """Where a prefill chunk from `start` should end, if it may go as far as `end`."""
        return end

    def missing(self, start: int, end: int) -> int:
        """How many more blocks the table needs to compute the tokens from `start` to `end`."""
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
        """Release the blocks that no token from this position on will read."""

    def release(self) -> None:
        # In reverse, so that a prefix is evicted after the blocks that continue it.
        for block in reversed(self.blocks.values()):
            self._pool.release(block)
            self._pool.offload(block)

    def _cached(self, column: int) -> Block | None:
        hash = self._hash_of(column)
        block = self._pool.cached(self._group, column, hash)
        if block is None and (self._group, hash) in self.on_disk:
            return Block(self._group, ON_DISK, column, step=0, ref_count=0, hash=hash)
        return block

    def _allocate(self, column: int) -> Block:
        block = self.blocks[column] = self._pool.allocate(self._group, column)
        block.is_protected = self.is_protected
        return block


class SlidingWindowTable(BlockTable):
    """The table for a sliding window. It allocates chunk by chunk, and frees behind the window.

    A hit needs only one window of blocks before its end. The window before each reuse point stays
    cached as long as the sequence's other blocks. All other freed blocks are evicted first.
    """

    needs_whole_prefix = False

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        super().__init__(pool, limits, group, hash_of)
        self.reach = self._window_blocks = limits.window_blocks(group)
        self._reusable: list[Block] = []

    @property
    def capacity(self) -> int:
        has_blocks_to_free = len(self.blocks) > self._window_blocks + 2
        return 0 if has_blocks_to_free else self._end * self._block_size

    def longest_hit(self, max_blocks: int) -> int:
        found: dict[int, Block] = {}
        length = column = max_blocks
        while (column := column - 1) >= max(0, length - self._window_blocks):
            if (block := self._cached(column)) is None:
                length = column
                found = {}
            else:
                found[column] = block
        self.blocks = dict(reversed(found.items()))
        return length

    def missing(self, start: int, end: int) -> int:
        return max(0, -(-end // self._block_size) - self._end)

    def free_before(self, position: int) -> None:
        """The window is counted back from the block's start, where a later hit could end."""
        first_held = self._end - len(self.blocks)
        for column in range(first_held, position // self._block_size - self._window_blocks):
            self._pool.release(block := self.blocks.pop(column))
            if any(point - self._window_blocks <= column < point for point in self._reuse_points):
                self._reusable.append(block)
                self._pool.offload(block)
            else:
                self._pool.evict_first(block)

    def release(self) -> None:
        super().release()
        for block in reversed(self._reusable):
            self._pool.evict_last(block)
            self._pool.offload(block)


class RecurrentTable(BlockTable):
    """The table for recurrent layers, such as Mamba's, in which a block holds one whole state.

    A sequence has a working state, and one more for each draft. A block in column `i` is a
    snapshot, which makes prefix caching possible. The token that ends the column writes its state
    there, and the next token reads it from there, so neither taking nor restoring a snapshot copies
    anything. A snapshot that a rejected draft wrote is overwritten, as its keys would be.

    If there is room, a snapshot is taken wherever a chunk or a decode ends a column. Snapshots at
    reuse points stay cached as long as the sequence's other blocks. So does the latest one, from
    which a chat's next turn resumes. All others are evicted first.
    """

    needs_whole_prefix = False

    def __init__(self, pool: BlockPool, limits: Limits, group: int, hash_of: BlockHash) -> None:
        super().__init__(pool, limits, group, hash_of)
        self._first_state = limits.first_state_column
        self._num_states = 0  # the working state, and one for each draft
        self._num_written_states = 1  # by the last step. Only the device knows which one is valid
        self._reusable: list[Block] = []
        self._latest: Block | None = None

    @property
    def capacity(self) -> int:
        return 0 if len(self.blocks) > 1 else (self._end + 1) * self._block_size - 1

    def longest_hit(self, max_blocks: int) -> int:
        self.blocks = {}
        for column in reversed(range(max_blocks)):
            if (block := self._cached(column)) is not None:
                self.blocks[column] = block
                return column + 1
        return 0

    def is_hit_ready(self) -> bool:
        return all(block.step < self._pool.step for block in self.blocks.values())

    def demand(self, hit: int, tokens: int) -> int:
        """Count the working state, a first snapshot, and the hit's snapshot unless it is held."""
        return 2 + sum(block.ref_count == 0 for block in self.blocks.values())

    def chunk_end(self, start: int, end: int) -> int:
        """A chunk yields only its last token's state, so it stops where a snapshot is wanted."""
        size = self._block_size
        stops = [point * size for point in self._reuse_points]
        if stops and end < self._prompt_tokens:
            stops.append(end // size * size)
        return min((stop for stop in stops if start < stop < end), default=end)

    def missing(self, start: int, end: int) -> int:
        return max(0, self._num_states_for(start, end) - self._num_states)

    def allocate(self, start: int, end: int, missing: int) -> list[Block]:
        first = self._first_state + self._num_states
        new = [self._allocate(column) for column in range(first, first + missing)]
        self._num_states += missing
        self._num_written_states = self._num_states_for(start, end)
        # Whether a column gets a snapshot is decided once, before any step can reach its end.
        for column in range(self._end, end // self._block_size):
            has_state = (column + 1) * self._block_size > end - self._num_written_states
            if has_state and self._reuse_points and self._pool.has_room_for_one(self._group):
                new.append(self._allocate(column))
            self._end += 1
        return new

    def free_before(self, position: int) -> None:
        while self._num_states > self._num_written_states:
            self._num_states -= 1
            self._pool.release(self.blocks.pop(self._first_state + self._num_states))
        for column in [each for each in self.blocks if each < (position - 1) // self._block_size]:
            self._pool.release(block := self.blocks.pop(column))
            if column + 1 in self._reuse_points:
                self._reusable.append(block)
                self._pool.offload(block)
                continue
            if self._latest is not None:
                self._pool.evict_first(self._latest)
            self._latest = block

    def release(self) -> None:
        super().release()
        for block in filter(None, [self._latest, *reversed(self._reusable)]):
            self._pool.evict_last(block)
            self._pool.offload(block)

    def _num_states_for(self, start: int, end: int) -> int:
        """A decode keeps the state after each of its tokens, and a prefill chunk only its last."""
        return end - start if start >= self._prompt_tokens else 1
