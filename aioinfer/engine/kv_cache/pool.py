"""The KV cache's memory: who holds each block, and which known prefixes the others still contain.

Memory comes in pages of one size. A page belongs to one group at a time, and holds a fixed number
of that group's blocks. When a group needs a page, and another's blank blocks add up to one, the few
blocks in the way are moved. So nothing is lost to fragments: what fits is a matter of counting,
and all groups' cached blocks compete in one order of eviction.

Steps run in the order they are scheduled. So a block can be shared as soon as the step that fills
it is scheduled, and moved or reused while a step that reads it is still in flight.

With offloading, a block that is worth keeping is copied to the host as soon as it is released, and
not when it is evicted. The copy has then nearly always ended before a step needs its memory.
"""

from array import array
from collections.abc import Sequence
from itertools import product
from math import lcm

from msgspec import Struct

from aioinfer.engine.kv_cache.eviction import EvictionOrder, Protection
from aioinfer.engine.kv_cache.offload import HostBlock, HostPool, block_sizes
from aioinfer.specs.messages import Transfers

ON_HOST = -1
"""The id of an offloaded block, until `restore` allocates a block on the device for it."""
ON_DISK = -2
"""The id of a block that a hit could have, once it has been read from the disk."""

_SHARED_REFRESH_NS = 10 * 10**9  # how often the disk hears that a block is still held


class Block(Struct, eq=False, gc=False):
    group: int
    id: int
    """page * blocks_per_page + the block's place in its page. A move changes the id."""
    column: int
    """The block's index in the block table of every sequence that holds it."""
    step: int
    """The number of the step that the block was allocated for."""
    ref_count: int = 1
    hash: int | None = None
    """The block's key in the prefix cache, once the block is full."""
    loaded_by: int = 0
    """The id of the transfer that loaded the block from the host, or 0."""
    stored_by: int = 0
    """The id of the transfer that stored the block on the host, or 0."""
    has_draft_kv: bool = False
    """The block also holds a draft model's keys and values."""
    is_protected: bool = False
    used_at: int = 0


class _GroupBlocks:
    """The blocks in the pages that one group has."""

    def __init__(self, blocks_per_page: int) -> None:
        self.blocks_per_page = blocks_per_page
        self.num_held = 0  # blocks with a reference count above zero
        # Ids that hold nothing. The last in is the first out, so a CPU touches little memory.
        self.blank: dict[int, None] = {}
        self.by_id: dict[int, Block] = {}  # held or cached blocks
        self.by_hash: dict[int, Block] = {}


class BlockPool:
    def __init__(
        self, pages: int, blocks_per_page: Sequence[int], host_pages: int, has_disk: bool
    ) -> None:
        self.step = 1
        """The number of the step being planned. Its stores and loads are the transfers with the
        ids `2 * step` and `2 * step + 1`."""
        self.pending_transfer_id = 0
        """The last transfer that the step being planned has to wait for."""
        self.moves: list[tuple[Block, int, int]] = []
        """The moves since the last step, in order: the block, its old id and its new id."""
        self._pages = pages
        self._blank_pages = list(reversed(range(pages)))
        self._shares = [_GroupBlocks(count) for count in blocks_per_page]
        self._sizes = block_sizes(blocks_per_page)
        self.protection = Protection()
        self._evictable: EvictionOrder[Block] = EvictionOrder(self.protection)
        self.host = None
        if host_pages:
            self.host = HostPool(host_pages, blocks_per_page, self.protection, has_disk)
        self.stores: list[Block] = []
        """The blocks that the next step copies to the host."""
        self._loads: list[tuple[Block, HostBlock]] = []

    @property
    def usage(self) -> float:
        """The share of the memory that running sequences hold."""
        return sum(share.num_held / share.blocks_per_page / self._pages for share in self._shares)

    @property
    def idle_share(self) -> float:
        """The share of the memory that holds cached blocks which no sequence uses."""
        units_per_page = lcm(*(share.blocks_per_page for share in self._shares))
        return self._evictable.size / units_per_page / max(self._pages, 1)

    def has_room(self, num_new_blocks: list[int]) -> bool:
        """Whether all groups together fit, if each holds that many more blocks."""
        num_pages = 0
        for share, count in zip(self._shares, num_new_blocks, strict=True):
            num_pages += -(-(share.num_held + count) // share.blocks_per_page)
        return num_pages <= self._pages

    def has_room_for_one(self, group: int) -> bool:
        return self.has_room([int(index == group) for index in range(len(self._shares))])

    def allocate(self, group: int, column: int) -> Block:
        """Take a block, evicting cached ones as needed. The caller has checked `has_room`."""
        share = self._shares[group]
        if not share.blank:
            self._find_blank(share)
        id = share.blank.popitem()[0]
        block = share.by_id[id] = Block(group, id, column, self.step)
        share.num_held += 1
        return block

    def restore(self, offloaded: Block) -> Block:
        """Allocate a block for an offloaded one, and queue its load from the host."""
        group = offloaded.group
        hash = offloaded.hash
        assert self.host is not None and hash is not None
        source = self.host.get(group, hash)
        assert source is not None
        self.host.pin(source)
        self.host.touch(source, is_protected=False)
        block = self.allocate(group, offloaded.column)
        self.cache(block, hash)
        block.loaded_by = 2 * self.step + 1
        block.is_protected = source.is_protected
        self._loads.append((block, source))
        return block

    def offload(self, block: Block) -> None:
        """Queue a copy to the host, if the block is in the prefix cache and a step has filled it.

        Only the disk wants a block that other sequences still hold. A system prompt may never be
        released by all, and without its blocks no conversation on the disk could be used.
        """
        host = self.host
        if host is None or block.hash is None or block.step == self.step:
            return
        is_cached = self._shares[block.group].by_hash.get(block.hash) is block
        if not is_cached or (block.ref_count and not host.has_disk):
            return
        if (copy := host.get(block.group, block.hash)) is None:
            block.stored_by = 2 * self.step
            self.stores.append(block)
        elif not block.ref_count or copy.used_at < self.protection.now - _SHARED_REFRESH_NS:
            host.touch(copy, block.is_protected)
            host.mark_unsaved(copy)

    def acquire(self, block: Block) -> None:
        """Hold a block that the prefix cache has."""
        if not block.ref_count:
            self._evictable.remove(block)
            self._shares[block.group].num_held += 1
        block.ref_count += 1

    def release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            share = self._shares[block.group]
            share.num_held -= 1
            if block.hash is None:
                share.blank[block.id] = None
            else:
                self._evictable.append(block, self._sizes[block.group])

    def cached(self, group: int, column: int, hash: int) -> Block | None:
        block = self._shares[group].by_hash.get(hash)
        if block is None and self.host is not None and self.host.get(group, hash):
            return Block(group, ON_HOST, column, step=0, ref_count=0, hash=hash)
        return block

    def cache(self, block: Block, hash: int) -> None:
        """Enter a full block in the prefix cache.

        The block replaces an idle one with the same hash, which would otherwise be evicted sooner
        than the blocks that follow it.
        """
        by_hash = self._shares[block.group].by_hash
        if (duplicate := by_hash.get(hash)) is not None:
            if duplicate.ref_count:
                return
            block.is_protected |= duplicate.is_protected
            self._evict(duplicate)
        by_hash[hash] = block
        block.hash = hash

    def evict_first(self, block: Block) -> None:
        self._evictable.demote(block)

    def evict_last(self, block: Block) -> None:
        self._evictable.touch(block)

    def demote(self, group: int, hash: int) -> None:
        """Make the block with this hash the next that every tier evicts, unless it is held."""
        if (block := self._shares[group].by_hash.get(hash)) is not None:
            if block.ref_count:
                return
            self._evictable.demote(block)
        if self.host is not None:
            self.host.demote(group, hash)

    def discard(self, hashes: set[int]) -> None:
        """Drop the idle blocks with these hashes, in every group and on the host too."""
        self.stores = [block for block in self.stores if block.hash not in hashes]
        for (group, share), hash in product(enumerate(self._shares), hashes):
            if (block := share.by_hash.get(hash)) is not None and not block.ref_count:
                self._evict(block)
            if self.host is not None and (copy := self.host.get(group, hash)):
                self.host.discard(copy)

    def evict_all(self) -> None:
        for block in list(self._evictable):
            self._evict(block)
        if self.host is not None:
            self.host.clear()
            self.stores.clear()

    def wait_for_transfer(self, transfer_id: int) -> None:
        """Make the step being planned wait for that transfer, and so for all before it."""
        self.pending_transfer_id = max(self.pending_transfer_id, transfer_id)

    def end_step(self) -> Transfers | None:
        transfers = self._transfers(self.host) if self.host else None
        self.moves = []
        self.stores = []
        self._loads = []
        self.pending_transfer_id = 0
        self.step += 1
        return transfers

    def _transfers(self, host: HostPool) -> Transfers | None:
        stores = array("i")
        loads = array("i")
        origins = {block: source for block, source, _ in reversed(self.moves)}
        pinned = [copy for _, copy in self._loads]
        for block in self.stores:
            if (copy := self._copy_on_host(host, block)) is not None:
                pinned.append(copy)
                stores.extend((block.group, origins.get(block, block.id), copy.id))
                if block in origins:  # the store reads the place that the block moved from
                    self._await_transfers_of(block)
        for block, copy in self._loads:
            if block.ref_count or block in self._evictable:  # else it was evicted again
                copy.transfer_id = 2 * self.step + 1
                loads.extend((block.group, block.id, copy.id))
        host.unpin(reversed(pinned))
        if not (stores or loads or self.pending_transfer_id):
            return None
        return Transfers(stores.tobytes(), loads.tobytes(), 2 * self.step, self.pending_transfer_id)

    def _copy_on_host(self, host: HostPool, block: Block) -> HostBlock | None:
        """Return a pinned block for a store, or None if the host has a copy or has no room."""
        assert block.hash is not None
        if host.get(block.group, block.hash):
            return None
        if (copy := host.allocate(block.group, block.hash, block.is_protected)) is not None:
            copy.transfer_id = copy.stored_by = 2 * self.step
            host.publish(copy)
            host.mark_unsaved(copy)
        elif host.has_disk:
            host.overflow.append((block.group, block.hash))
        return copy

    def _await_transfers_of(self, block: Block) -> None:
        """Make the step wait for the block's transfers, since it may overwrite that memory."""
        self.wait_for_transfer(max(block.loaded_by, block.stored_by))

    def _evict(self, block: Block) -> None:
        assert block.hash is not None
        if self.host is not None:
            self._await_transfers_of(block)
        share = self._shares[block.group]
        self._evictable.remove(block)
        del share.by_hash[block.hash]
        share.blank[block.id] = None

    def _find_blank(self, share: _GroupBlocks) -> None:
        """Give the group a blank block: from a free page, another group's page, or an eviction."""
        while not (share.blank or self._blank_pages):
            for other in self._shares:
                if len(other.blank) >= other.blocks_per_page:
                    self._vacate_page(other)
                    break
            else:
                victim = self._evictable.first()
                assert victim is not None
                self._evict(victim)
        if not share.blank:
            first = self._blank_pages.pop() * share.blocks_per_page
            for id in reversed(range(first, first + share.blocks_per_page)):
                share.blank[id] = None

    def _vacate_page(self, share: _GroupBlocks) -> None:
        """Free one of the group's pages, by moving its blocks to blank ids in other pages.

        The page is that of the last block to go blank, whose neighbours are probably blank too.
        """
        last = share.blank.popitem()[0]
        size = share.blocks_per_page
        page = last // size
        in_the_way = []
        for id in range(page * size, (page + 1) * size):
            if id in share.blank:
                del share.blank[id]
            elif id != last:
                in_the_way.append(share.by_id[id])
        for block in in_the_way:
            self._await_transfers_of(block)
            source = block.id
            block.id = share.blank.popitem()[0]
            share.by_id[block.id] = block
            self.moves.append((block, source, block.id))
        self._blank_pages.append(page)
