"""Paged allocation and prefix caching for all KV cache groups, behind one interface."""

from array import array
from dataclasses import dataclass
from functools import partial
from itertools import cycle, takewhile
from operator import attrgetter

from xxhash import xxh3_128_intdigest

from aioinfer.engine.kv_cache.cross_attention import CrossAttentionTable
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
    """What the prefix cache has for a waiting sequence. A hit is valid until the pool changes."""

    sequence: Sequence
    tables: list[BlockTable]
    num_blocks: int = 0
    """The length of the longest prefix that every group can resume from."""
    num_tokens: int = 0
    branch_point: int = 0
    """The column where the prompt diverges from earlier ones. It is beyond `num_blocks` if a
    window or a recurrent state is missing there."""

    @property
    def num_uncached_tokens(self) -> int:
        return len(self.sequence.tokens) - self.num_tokens

    @property
    def is_ready(self) -> bool:
        """False if the hit needs a recurrent state that the step being planned computes."""
        return all(table.is_hit_ready() for table in self.tables)


class KVCacheManager:
    def __init__(self, limits: Limits, secret: int = 0) -> None:
        groups = limits.groups if limits.blocks else ()
        self.pool = BlockPool(limits.blocks, [x.blocks_per_page for x in groups], limits.host_pages)
        self._limits = limits
        self._block_size = limits.block_size
        self._table_columns = limits.table_columns
        self._table_types = [_table_type(group) for group in groups]
        self._secret = secret  # with a known seed, xxh3 collisions can be prepared
        self._tables: dict[Sequence, list[BlockTable]] = {}
        self._new_blocks: list[tuple[Sequence, list[Block]]] = []

    def find_hit(self, sequence: Sequence) -> PrefixHit:
        hash_of = partial(self._hash, sequence)
        tables = [
            table_type(self.pool, self._limits, group, hash_of)
            for group, table_type in enumerate(self._table_types)
        ]
        if not (tables and sequence.reads_cache):
            return PrefixHit(sequence, tables)
        # The last token is always computed, for its logits.
        max_blocks = (len(sequence.tokens) - 1) // self._block_size
        # A group may shorten the hit to a length that another lacks, so ask until all agree.
        turns = cycle(tables)
        num_blocks = branch_point = next(turns).longest_hit(max_blocks)
        num_agreed = 1
        while num_agreed < len(tables):
            found = next(turns).longest_hit(num_blocks)
            num_agreed = num_agreed + 1 if found == num_blocks else 1
            num_blocks = found
        return PrefixHit(sequence, tables, num_blocks, num_blocks * self._block_size, branch_point)

    def has_room(self, hit: PrefixHit) -> bool:
        """Whether the whole prompt fits. By `Limits.max_length`, it always fits an empty cache."""
        tokens = len(hit.sequence.tokens)
        return self.pool.has_room([table.demand(hit.num_blocks, tokens) for table in hit.tables])

    def admit(self, hit: PrefixHit) -> None:
        """Take hold of the hit's blocks, and start to load those that were offloaded."""
        sequence = hit.sequence
        tokens = len(sequence.tokens)
        reuse_points: set[int] = set()
        if sequence.may_be_reused:
            ends = tokens - 1, sequence.prompt_length - _UNSTABLE_TOKENS
            reuse_points = {
                hit.num_blocks,
                hit.branch_point,
                *(n // self._block_size for n in ends),
            }
        for table in hit.tables:
            table.admit(hit.num_blocks, tokens, reuse_points)
        for table in hit.tables:
            if self._limits.host_pages:
                table.restore()
                loads = (block.loaded_by for block in table.blocks.values())
                sequence.pending_transfer_id = max([sequence.pending_transfer_id, *loads])
            self._new_blocks.append((sequence, list(table.blocks.values())))
        self._tables[sequence] = hit.tables
        if self._limits.speculation and hit.tables:
            blocks = takewhile(attrgetter("has_draft_kv"), hit.tables[0].blocks.values())
            sequence.num_draft_computed_tokens = self._block_size * sum(1 for _ in blocks)

    def chunk_size(self, sequence: Sequence, max_tokens: int) -> int:
        """Shorten the next prefill chunk, so that it ends where a snapshot is wanted."""
        start = sequence.num_computed_tokens
        end = start + max_tokens
        if sequence.may_be_chunked:
            for table in self._tables[sequence]:
                end = table.chunk_end(start, end)
        return end - start

    def allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """Allocate blocks for the sequence's next `num_tokens`, in every group or in none."""
        tables = self._tables[sequence]
        start = sequence.num_computed_tokens
        end = start + num_tokens
        num_confirmed = len(sequence.tokens)
        full = min(start, num_confirmed) // self._block_size
        # The position that the sequence goes back to if every draft in flight is rejected.
        earliest = min(start, num_confirmed - 1 + sequence.num_steps_in_flight)
        missing = []
        for table in tables:
            table.cache_full_blocks(full)
            table.free_before(earliest)
            missing.append(table.missing(start, end))
        if not self.pool.has_room(missing):
            return False
        capacity = sequence.max_length
        for table, num_missing in zip(tables, missing, strict=True):
            self._new_blocks.append((sequence, table.allocate(start, end, num_missing)))
            capacity = min(capacity, table.capacity)
        sequence.capacity = capacity
        return True

    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> bool:
        """Allocate blocks for a drafter's next `num_tokens`. Its layers are in the first group."""
        tables = self._tables[sequence]
        start = sequence.num_computed_tokens
        if missing := tables[0].missing(start, start + num_tokens):
            if not self.pool.has_room([missing] + [0] * (len(tables) - 1)):
                return False
            self._new_blocks.append(
                (sequence, tables[0].allocate(start, start + num_tokens, missing))
            )
        return True

    def mark_draft_kv(self, sequence: Sequence, end: int) -> None:
        """Note that the draft model has computed up to `end`, which a later hit need not repeat."""
        blocks = self._tables[sequence][0].blocks
        size = self._block_size
        for column in range(sequence.num_draft_computed_tokens // size, end // size):
            blocks[column].has_draft_kv = True
        sequence.num_draft_computed_tokens = max(sequence.num_draft_computed_tokens, end)

    def invalidate_draft_kv(self, sequence: Sequence) -> None:
        """Make the draft model recompute the sequence's cached blocks for their next user."""
        for column, hash in enumerate(sequence.block_hashes):
            if block := self.pool.cached(0, column, hash):
                block.has_draft_kv = False

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Offer the prefix cache each block whose tokens are all confirmed and scheduled."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self._block_size
        for table in self._tables[sequence]:
            table.cache_full_blocks(full)

    def release(self, sequence: Sequence) -> None:
        self.cache_full_blocks(sequence)
        # Release full attention's blocks last, so that they still mark where prompts diverge.
        for table in reversed(self._tables.pop(sequence)):
            table.release()

    def reset_prefix_cache(self) -> None:
        """Hide from later requests all that is cached now, or that running sequences will cache."""
        self._secret = xxh3_128_intdigest(b"", self._secret) >> 64
        self.pool.evict_all()

    def clear(self) -> None:
        """Forget every block, because the ranks have lost them. No sequence may be running."""
        self.pool.evict_all()
        self.pool.end_step()
        self._new_blocks = []

    def end_step(self) -> tuple[bytes, bytes, Transfers | None]:
        """Return a step's `new_blocks`, `copies` and `transfers`."""
        if not (self._new_blocks or self.pool.moves):
            return b"", b"", self.pool.end_step()
        new_blocks = array("i")
        copies = array("i")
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
        """The hash of the cache key, and of the tokens and images up to the end of that block."""
        hashes = sequence.block_hashes
        size = self._block_size
        while (known := len(hashes)) <= column:
            parent = hashes[-1] if hashes else xxh3_128_intdigest(sequence.cache_key, self._secret)
            content = sequence.tokens[known * size : (known + 1) * size].tobytes()
            if sequence.images:  # all images have the same placeholder token ids
                spans = spans_within(sequence.images, known * size, (known + 1) * size)
                content += b"".join(b"%d %b" % (span.start, span.crop.digest) for span in spans)
            hashes.append(xxh3_128_intdigest(parent.to_bytes(16) + content, self._secret))
        return hashes[column]


def _table_type(group: CacheGroup) -> type[BlockTable]:
    if group.recurrent:
        return RecurrentTable
    if group.encoder_tokens:
        return CrossAttentionTable
    return BlockTable if group.window is None else SlidingWindowTable
