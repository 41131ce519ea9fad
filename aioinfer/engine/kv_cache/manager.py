"""Paged allocation and prefix caching over all cache groups, which the scheduler sees as one."""

from array import array
from dataclasses import dataclass
from functools import partial
from itertools import cycle, takewhile
from operator import attrgetter

from xxhash import xxh3_128_intdigest

from aioinfer.engine.kv_cache.groups import BlockTable, RecurrentTable, SlidingWindowTable
from aioinfer.engine.kv_cache.pool import Block, BlockPool
from aioinfer.engine.sequence import Sequence
from aioinfer.multimodal.crops import spans_within
from aioinfer.specs.messages import CacheGroup, Limits, Transfers

# A chat template may end a prompt with a few tokens, such as an opened think block, that the next
# turn's prompt leaves out.
_UNSTABLE_TOKENS = 8


@dataclass(slots=True)
class PrefixHit:
    """What the prefix cache has for a waiting sequence. It holds until the pool next changes."""

    sequence: Sequence
    tables: list[BlockTable]
    blocks: int = 0
    """The prefix that every group can resume from."""
    branch_point: int = 0
    """Where it parts from earlier prompts. That is further on if a window or a state is missing."""

    @property
    def is_ready(self) -> bool:
        """If not, the step being planned is the one that computes it."""
        return all(table.is_hit_ready() for table in self.tables)


class KVCacheManager:
    def __init__(self, limits: Limits, secret: int = 0) -> None:
        groups = limits.groups if limits.blocks else ()
        self.pool = BlockPool(limits.blocks, [x.blocks_per_page for x in groups], limits.host_pages)
        self._limits = limits
        self._block_size = limits.block_size
        self._table_columns = limits.table_columns
        self._kinds = [_kind_of(group) for group in groups]
        self._secret = secret  # with a known seed, xxh3 collisions can be prepared
        self._tables: dict[Sequence, list[BlockTable]] = {}
        self._new_blocks: list[tuple[Sequence, list[Block]]] = []

    def find_hit(self, sequence: Sequence) -> PrefixHit:
        hash_of = partial(self._hash, sequence)
        tables = [
            kind(self.pool, self._limits, group, hash_of) for group, kind in enumerate(self._kinds)
        ]
        if not (tables and sequence.reads_cache):
            return PrefixHit(sequence, tables)
        # The last token is always computed, for its logits.
        turns, most = cycle(tables), (len(sequence.tokens) - 1) // self._block_size
        length = branch_point = next(turns).longest_hit(most)
        agreed = 1
        while agreed < len(tables):  # each group can shorten it to a length that another lacks
            found = next(turns).longest_hit(length)
            length, agreed = found, agreed + 1 if found == length else 1
        return PrefixHit(sequence, tables, length, branch_point)

    def has_room(self, hit: PrefixHit) -> bool:
        """For the whole prompt. `Limits.max_length` is such that an empty cache always has."""
        tokens = len(hit.sequence.tokens)
        return self.pool.has_room([table.demand(hit.blocks, tokens) for table in hit.tables])

    def admit(self, hit: PrefixHit) -> int:
        """Return how many of its tokens are cached."""
        sequence, tokens, reuse_points = hit.sequence, len(hit.sequence.tokens), set[int]()
        if sequence.may_be_reused:
            ends = tokens - 1, sequence.prompt_length - _UNSTABLE_TOKENS
            reuse_points = {hit.blocks, hit.branch_point, *(n // self._block_size for n in ends)}
        for table in hit.tables:
            table.admit(hit.blocks, tokens, reuse_points)
        for table in hit.tables:
            if self._limits.host_pages:
                table.restore()
                loads = (block.loaded_by for block in table.blocks.values())
                sequence.pending_transfer_id = max([sequence.pending_transfer_id, *loads])
            self._new_blocks.append((sequence, list(table.blocks.values())))
        self._tables[sequence] = hit.tables
        if self._limits.speculation and hit.tables:
            blocks = takewhile(attrgetter("is_followed"), hit.tables[0].blocks.values())
            sequence.num_draft_computed_tokens = self._block_size * sum(1 for _ in blocks)
        return hit.blocks * self._block_size

    def chunk_size(self, sequence: Sequence, most: int) -> int:
        start = sequence.num_computed_tokens
        end = start + most
        if sequence.may_be_chunked:
            for table in self._tables[sequence]:
                end = table.chunk_end(start, end)
        return end - start

    def allocate(self, sequence: Sequence, count: int) -> bool:
        """Find blocks in every group for its next tokens, or else in none."""
        tables, start, confirmed = (
            self._tables[sequence],
            sequence.num_computed_tokens,
            len(sequence.tokens),
        )
        full, end = min(start, confirmed) // self._block_size, start + count
        earliest = min(start, confirmed - 1 + sequence.in_flight)  # if every draft proves wrong
        missing = []
        for table in tables:
            table.cache_full_blocks(full)
            table.free_before(earliest)
            missing.append(table.missing(start, end))
        if not self.pool.has_room(missing):
            return False
        capacity = sequence.max_length
        for table, lacking in zip(tables, missing, strict=True):
            self._new_blocks.append((sequence, table.allocate(start, end, lacking)))
            capacity = min(capacity, table.capacity)
        sequence.capacity = capacity
        return True

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Find blocks for a drafter to run so far ahead. All its layers are in the first group."""
        tables, start = self._tables[sequence], sequence.num_computed_tokens
        if missing := tables[0].missing(start, start + count):
            if not self.pool.has_room([missing] + [0] * (len(tables) - 1)):
                return False
            self._new_blocks.append((sequence, tables[0].allocate(start, start + count, missing)))
        return True

    def follow(self, sequence: Sequence, end: int) -> None:
        """A draft model computes its tokens up to there, which a later hit is spared."""
        blocks, size = self._tables[sequence][0].blocks, self._block_size
        for column in range(sequence.num_draft_computed_tokens // size, end // size):
            blocks[column].is_followed = True
        sequence.num_draft_computed_tokens = max(sequence.num_draft_computed_tokens, end)

    def unfollow(self, sequence: Sequence) -> None:
        """Have a draft model compute the sequence's cached blocks again for whoever takes them."""
        for column, hash in enumerate(sequence.block_hashes):
            if block := self.pool.cached(0, column, hash):
                block.is_followed = False

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Offer the prefix cache each block whose tokens are all confirmed and scheduled."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self._block_size
        for table in self._tables[sequence]:
            table.cache_full_blocks(full)

    def release(self, sequence: Sequence) -> None:
        self.cache_full_blocks(sequence)
        for table in reversed(self._tables.pop(sequence)):  # full attention's still show a branch
            table.release()

    def reset_prefix_cache(self) -> None:
        """No later request finds what is cached now, or what running sequences go on to cache."""
        self._secret = xxh3_128_intdigest(b"", self._secret) >> 64
        self.pool.evict_all()

    def clear(self) -> None:
        """The ranks have lost every block. No sequence may hold any."""
        self.pool.evict_all()
        self.pool.end_step()
        self._new_blocks = []

    def end_step(self) -> tuple[bytes, bytes, Transfers | None]:
        """Return a step's `new_blocks`, `copies` and `transfers`."""
        new_blocks, copies = array("i"), array("i")
        for block, source, target in self.pool.moves:
            copies.extend((block.group, source, target))
            if block.ref_count:
                self._new_blocks += (
                    (sequence, [block])
                    for sequence, tables in self._tables.items()
                    if tables[block.group].blocks.get(block.column) is block
                )
        # Ids are read only now, since a block may have moved since it was allocated.
        width = self._table_columns
        for sequence, blocks in self._new_blocks:
            assert sequence.row is not None
            for block in blocks:
                new_blocks.extend((sequence.row, block.group * width + block.column, block.id))
        self._new_blocks = []
        return new_blocks.tobytes(), copies.tobytes(), self.pool.end_step()

    def _hash(self, sequence: Sequence, column: int) -> int:
        """Stands for the sequence's key and all its tokens and images to the end of that block."""
        hashes, size = sequence.block_hashes, self._block_size
        while (known := len(hashes)) <= column:
            parent = hashes[-1] if hashes else xxh3_128_intdigest(sequence.cache_key, self._secret)
            content = sequence.tokens[known * size : (known + 1) * size].tobytes()
            if sequence.images:  # whose tokens are the same for every image
                spans = spans_within(sequence.images, known * size, (known + 1) * size)
                content += b"".join(b"%d %b" % (span.start, span.crop.digest) for span in spans)
            hashes.append(xxh3_128_intdigest(parent.to_bytes(16) + content, self._secret))
        return hashes[column]


def _kind_of(group: CacheGroup) -> type[BlockTable]:
    if group.recurrent:
        return RecurrentTable
    return BlockTable if group.window is None else SlidingWindowTable
