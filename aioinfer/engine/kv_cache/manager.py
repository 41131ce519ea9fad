"""Paged allocation and prefix caching for all KV cache groups, behind one interface.

A block's hash is a BLAKE2 digest of all that comes before the block's end, so no client can prepare
a collision, and every process computes the same digest. Above the digest's bits, a hash has the
epoch in which its sequence began. A new epoch hides all that the older ones have cached.
"""

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from itertools import cycle, takewhile
from operator import attrgetter

from aioinfer.engine.kv_cache.conversations import UNSTABLE_TOKENS, Conversations
from aioinfer.engine.kv_cache.cross_attention import CrossAttentionTable
from aioinfer.engine.kv_cache.groups import BlockTable, RecurrentTable, SlidingWindowTable
from aioinfer.engine.kv_cache.offload import BlockKey
from aioinfer.engine.kv_cache.pool import Block, BlockPool
from aioinfer.engine.sequence import Sequence
from aioinfer.multimodal.crops import spans_within
from aioinfer.specs.disk import DIGEST_BYTES
from aioinfer.specs.messages import CacheGroup, Limits, Transfers

_DIGEST_BITS = 8 * DIGEST_BYTES
_DIGEST_MASK = (1 << _DIGEST_BITS) - 1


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
    def __init__(self, limits: Limits) -> None:
        groups = limits.groups if limits.blocks else ()
        blocks_per_page = [group.blocks_per_page for group in groups]
        self.pool = BlockPool(limits.blocks, blocks_per_page, limits.host_pages, limits.has_disk)
        self._limits = limits
        self.block_size = limits.block_size
        self._table_columns = limits.table_columns
        self._table_types = [_table_type(group) for group in groups]
        self._epoch = 0
        self._conversations = Conversations(limits, self.pool)
        self._tables: dict[Sequence, list[BlockTable]] = {}
        self._new_blocks: list[tuple[Sequence, list[Block]]] = []

    def find_hit(self, sequence: Sequence, on_disk: Collection[BlockKey] = ()) -> PrefixHit:
        """With blocks `on_disk`, the hit is only a plan of what to read, and cannot be admitted."""
        hash_of = partial(self.block_hash, sequence)
        tables = [
            table_type(self.pool, self._limits, group, hash_of)
            for group, table_type in enumerate(self._table_types)
        ]
        if not (tables and sequence.reads_cache):
            return PrefixHit(sequence, tables)
        for table in tables:
            table.on_disk = on_disk
        # A group may shorten the hit to a length that another lacks, so ask until all agree.
        turns = cycle(tables)
        num_blocks = branch_point = next(turns).longest_hit(self.max_hit_blocks(sequence))
        num_agreed = 1
        while num_agreed < len(tables):
            found = next(turns).longest_hit(num_blocks)
            num_agreed = num_agreed + 1 if found == num_blocks else 1
            num_blocks = found
        return PrefixHit(sequence, tables, num_blocks, num_blocks * self.block_size, branch_point)

    def max_hit_blocks(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits."""
        return (len(sequence.tokens) - 1) // self.block_size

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
            ends = tokens - 1, sequence.prompt_length - UNSTABLE_TOKENS
            reuse_points = {
                hit.num_blocks,
                hit.branch_point,
                *(n // self.block_size for n in ends),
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
        if sequence.may_be_reused and hit.tables:
            self._protect(hit)
        if self._limits.speculation and hit.tables:
            blocks = takewhile(attrgetter("has_draft_kv"), hit.tables[0].blocks.values())
            sequence.num_draft_computed_tokens = self.block_size * sum(1 for _ in blocks)

    def _protect(self, hit: PrefixHit) -> None:
        """Protect a new request's hit from scans, and all blocks of a conversation that returns."""
        sequence = hit.sequence
        is_new = sequence.cached_tokens is None
        if is_new and not sequence.pooling:
            if num_blocks := sequence.prompt_length // self.block_size:
                self.block_hash(sequence, num_blocks - 1)
            self._conversations.begin_turn(sequence, hit.tables, hit.num_blocks, hit.branch_point)
        for table in hit.tables:
            table.is_protected = sequence.is_returning
            if sequence.is_returning or (is_new and sequence.parent is None):
                for block in table.blocks.values():
                    block.is_protected = True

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
        full = min(start, num_confirmed) // self.block_size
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
        size = self.block_size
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
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self.block_size
        for table in self._tables[sequence]:
            table.cache_full_blocks(full)

    def release(self, sequence: Sequence) -> None:
        self.cache_full_blocks(sequence)
        # Release full attention's blocks last, so that they still mark where prompts diverge.
        for table in reversed(self._tables.pop(sequence)):
            table.release()
        if sequence.finish_reason is not None:
            self._conversations.end_turn(sequence)

    def reset_prefix_cache(self) -> None:
        """Hide from later requests all that is cached now, or that running sequences will cache."""
        self._epoch += 1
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

    def block_hash(self, sequence: Sequence, column: int) -> int:
        """The hash of the cache key, and of the tokens and media up to the end of that block."""
        hashes = sequence.block_hashes
        if column < len(hashes):
            return hashes[column]
        epoch = hashes[-1] >> _DIGEST_BITS if hashes else self._epoch
        digest = digest_of(hashes[-1]) if hashes else _digest(sequence.cache_key, b"cache key")
        size = self.block_size
        for start in range(len(hashes) * size, (column + 1) * size, size):
            content = sequence.tokens[start : start + size].tobytes()
            if sequence.media:  # all images have the same placeholder token ids
                spans = spans_within(sequence.media, start, start + size)
                content += b"".join(b"%d %b" % (span.start, span.crop.digest) for span in spans)
            digest = _digest(digest + content)
            hashes.append(epoch << _DIGEST_BITS | int.from_bytes(digest))
        return hashes[column]

    def is_current(self, hash: int) -> bool:
        """Whether the hash is from after the latest reset."""
        return hash >> _DIGEST_BITS == self._epoch


def digest_of(hash: int) -> bytes:
    """The part of a block's hash that is the same in every process."""
    return (hash & _DIGEST_MASK).to_bytes(DIGEST_BYTES)


def _digest(content: bytes, kind: bytes = b"") -> bytes:
    """`kind` keeps a salt that a client has chosen from passing for a block's content."""
    return blake2b(content, digest_size=DIGEST_BYTES, person=kind).digest()


def _table_type(group: CacheGroup) -> type[BlockTable]:
    if group.recurrent:
        return RecurrentTable
    if group.encoder_tokens:
        return CrossAttentionTable
    return BlockTable if group.window is None else SlidingWindowTable
