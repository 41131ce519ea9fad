"""The prefix cache's second tier: which offloaded blocks host memory holds, and under which ids.

As on the device, a page belongs to one group at a time. Blocks are never moved here. A group that
needs another group's page takes the page of the next block to be evicted, and evicts all of it.

Host memory is also the way to and from the disk. A block is pinned while a step or the disk uses
its memory, and keeps its id until then, even if it has been discarded. A block that the disk
has yet to get is evicted last.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from math import lcm

from msgspec import Struct

from aioinfer.engine.kv_cache.eviction import EvictionOrder, Protection

BlockKey = tuple[int, int]
"""A group, and a block's hash."""

_MAX_BACKLOG = 1 << 16  # blocks, beyond which the disk never hears of the oldest
_MAX_SPARED_SHARE = 0.75  # so that a disk that lags leaves some memory to the other blocks


class HostBlock(Struct, eq=False, gc=False):
    group: int
    id: int
    hash: int | None
    """None once the block has been evicted or discarded."""
    is_protected: bool
    used_at: int = 0
    transfer_id: int = 0
    """The latest transfer that uses the block's memory, also for an earlier block with its id."""
    stored_by: int = 0
    """The transfer that brought the block from the device, until the disk has been given it."""
    num_pins: int = 0


class HostPool:
    def __init__(
        self, pages: int, blocks_per_page: Sequence[int], protection: Protection, has_disk: bool
    ) -> None:
        self.has_disk = has_disk
        self.unsaved: dict[HostBlock, None] = {}
        """The blocks whose latest use the disk has yet to hear of, the most recent last."""
        self.overflow: deque[BlockKey] = deque(maxlen=_MAX_BACKLOG)
        """Blocks that found no room here, or lost it, before they had been saved."""
        self.demoted: deque[BlockKey] = deque(maxlen=_MAX_BACKLOG)
        """Blocks that the disk should evict first, if it has them."""
        self.usage = 0.0
        """The share of the host's memory that holds blocks which a lookup can find."""
        self.pages = pages
        self._blocks_per_page = blocks_per_page
        self._sizes = block_sizes(blocks_per_page)
        self._used_pages = 0
        self._order: EvictionOrder[HostBlock] = EvictionOrder(protection)
        # Blocks that would have been evicted, but that only this memory has. The oldest is first.
        self._spared: OrderedDict[HostBlock, int] = OrderedDict()
        self._spared_size = 0
        self._max_spared_size = _MAX_SPARED_SHARE * pages * lcm(*blocks_per_page)
        self._by_key: dict[BlockKey, HostBlock] = {}
        self._by_id: list[dict[int, HostBlock]] = [{} for _ in blocks_per_page]
        # Ids that hold nothing, each with the latest transfer that uses its memory.
        self._blank: list[dict[int, int]] = [{} for _ in blocks_per_page]

    def get(self, group: int, hash: int) -> HostBlock | None:
        return self._by_key.get((group, hash))

    def share_of(self, group: int) -> float:
        """The share of the host's memory that one block of the group takes."""
        return 1 / (self.pages * self._blocks_per_page[group])

    def allocate(self, group: int, hash: int, is_protected: bool) -> HostBlock | None:
        """Return a pinned block, which lookups find after `publish`, or None for want of room."""
        if not self._make_room(group):
            return None
        id, transfer_id = self._blank[group].popitem()
        block = HostBlock(group, id, hash, is_protected, transfer_id=transfer_id, num_pins=1)
        self._by_id[group][id] = block
        self._order.append(block, self._sizes[group])
        return block

    def publish(self, block: HostBlock) -> None:
        """Let lookups find a new block, unless it has been discarded or another has its hash."""
        if block.hash is None or self._by_key.setdefault((block.group, block.hash), block) != block:
            self.discard(block)
        else:
            self.usage += self.share_of(block.group)

    def touch(self, block: HostBlock, is_protected: bool) -> None:
        block.is_protected |= is_protected
        self._stop_sparing(block)
        self._order.remove(block)
        self._order.append(block, self._sizes[block.group])

    def mark_unsaved(self, block: HostBlock) -> None:
        if self.has_disk:
            self.unsaved.pop(block, None)
            self.unsaved[block] = None

    def mark_saved(self, block: HostBlock) -> None:
        self.unsaved.pop(block, None)
        block.stored_by = 0
        self._stop_sparing(block)

    def pin(self, block: HostBlock) -> None:
        block.num_pins += 1

    def unpin(self, blocks: Iterable[HostBlock]) -> None:
        """`blocks` come in the order of their use, the most recent first."""
        for block in blocks:
            block.num_pins -= 1
            if not block.num_pins and block not in self._order:  # eviction has passed over it
                self._order.prepend(block, self._sizes[block.group])

    def demote(self, group: int, hash: int) -> None:
        if (block := self.get(group, hash)) is not None:
            self._order.demote(block)
        if self.has_disk:
            self.demoted.append((group, hash))

    def discard(self, block: HostBlock) -> None:
        """Hide the block from lookups, and make its id the next to be reused."""
        if block.hash is not None and self.get(block.group, block.hash) is block:
            del self._by_key[block.group, block.hash]
            self.usage = max(0, self.usage - self.share_of(block.group))
        block.hash = None
        self.mark_saved(block)
        self._order.demote(block)

    def clear(self) -> None:
        for blocks in self._by_id:
            for block in blocks.values():
                self.discard(block)
        self.overflow.clear()
        self.demoted.clear()

    def _make_room(self, group: int) -> bool:
        while not self._blank[group]:
            if self._used_pages < self.pages:
                self._give_page(group, self._used_pages, transfer_id=0)
                self._used_pages += 1
            elif (victim := self._next_victim()) is None:
                return False
            else:
                self._evict(victim)
                if victim.group != group:
                    self._take_page(group, victim)
        return True

    def _next_victim(self) -> HostBlock | None:
        """Pass over pinned blocks, and if possible over those that the disk has yet to get."""
        while self._spared_size <= self._max_spared_size and (block := self._order.first()):
            if block.num_pins:
                self._order.remove(block)
            elif block.stored_by and block in self.unsaved:
                self._spared[block] = size = self._order.remove(block)
                self._spared_size += size
            else:
                return block
        return next(iter(self._spared), None)

    def _stop_sparing(self, block: HostBlock) -> None:
        if size := self._spared.pop(block, 0):
            self._spared_size -= size
            self._order.prepend(block, size)

    def _take_page(self, group: int, victim: HostBlock) -> None:
        """Give the group the page that `victim` was in, unless a block in that page is pinned."""
        owner = victim.group
        page = victim.id // self._blocks_per_page[owner]
        ids = self._ids_in_page(owner, page)
        neighbours = [self._by_id[owner][id] for id in ids if id in self._by_id[owner]]
        if not any(block.num_pins for block in neighbours):
            for block in neighbours:
                self._evict(block)
            self._give_page(group, page, max(map(self._blank[owner].pop, ids)))

    def _give_page(self, group: int, page: int, transfer_id: int) -> None:
        self._blank[group] |= dict.fromkeys(reversed(self._ids_in_page(group, page)), transfer_id)

    def _ids_in_page(self, group: int, page: int) -> range:
        size = self._blocks_per_page[group]
        return range(page * size, (page + 1) * size)

    def _evict(self, block: HostBlock) -> None:
        if block in self.unsaved and block.hash is not None:
            self.overflow.append((block.group, block.hash))
        self.discard(block)
        self._order.remove(block)
        del self._by_id[block.group][block.id]
        self._blank[block.group][block.id] = block.transfer_id


def block_sizes(blocks_per_page: Sequence[int]) -> list[int]:
    """The size of each group's block, in a unit that makes all of them whole numbers."""
    return [lcm(*blocks_per_page) // count for count in blocks_per_page]
