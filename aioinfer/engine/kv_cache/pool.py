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
from collections import OrderedDict
from collections.abc import Sequence
from itertools import product

from msgspec import Struct

from aioinfer.engine.kv_cache.offload import HostPool
from aioinfer.specs.messages import Transfers

ON_HOST = -1
"""The id of a block that is not on the device, until `restore` gives it one."""


class Block(Struct, eq=False, gc=False):
    group: int
    id: int
    """page * blocks_per_page + its place in that page. A move changes it."""
    column: int
    """Where it stands in the block table of every sequence that holds it."""
    step: int
    """The step for which it was allocated."""
    ref_count: int = 1
    hash: int | None = None
    """Under which the prefix cache has it."""
    loaded_by: int = 0
    """The number of the transfer that brought it from the host, if one did."""
    stored_by: int = 0
    is_followed: bool = False
    """It also holds a draft model's keys and values."""


class _Share:
    """The pages that one group has."""

    def __init__(self, blocks_per_page: int) -> None:
        self.blocks_per_page = blocks_per_page
        self.held = 0
        self.blank: dict[int, None] = {}  # last in, first out, so a CPU touches little memory
        self.by_id: dict[int, Block] = {}  # for the ids that are not blank
        self.by_hash: dict[int, Block] = {}


class BlockPool:
    def __init__(self, pages: int, blocks_per_page: Sequence[int], host_pages: int = 0) -> None:
        self.step = 1
        self.pending_transfer_id = 0
        """The last transfer that the step being planned has to wait for."""
        self.moves: list[tuple[Block, int, int]] = []
        """Since the last step, in order: a block, the id that it left, and the one that it took."""
        self._pages = pages
        self._blank_pages = list(reversed(range(pages)))
        self._shares = [_Share(count) for count in blocks_per_page]
        self._evictable: OrderedDict[Block, None] = OrderedDict()  # the first is the next to go
        self._host = HostPool(host_pages, blocks_per_page) if host_pages else None
        self._stores: list[Block] = []
        self._loads: list[tuple[Block, int]] = []  # with their ids on the host

    @property
    def usage(self) -> float:
        """The share of the memory that running sequences hold."""
        return sum(share.held / share.blocks_per_page / self._pages for share in self._shares)

    def has_room(self, more: list[int]) -> bool:
        """Whether each group can hold so many more blocks."""
        spare = self._pages
        for share, count in zip(self._shares, more, strict=True):
            spare += (share.held + count) // -share.blocks_per_page
        return spare >= 0

    def has_room_for_one(self, group: int) -> bool:
        return self.has_room([index == group for index in range(len(self._shares))])

    def allocate(self, group: int, column: int) -> Block:
        """The caller has made sure that there is room."""
        share = self._shares[group]
        if not share.blank:
            self._find_blank(share)
        id = share.blank.popitem()[0]
        block = share.by_id[id] = Block(group, id, column, self.step)
        share.held += 1
        return block

    def restore(self, offloaded: Block) -> Block:
        """Allocate a block, and have it filled from the host."""
        group, hash = offloaded.group, offloaded.hash
        assert self._host is not None and hash is not None
        block = self.allocate(group, offloaded.column)
        self.cache(block, hash)
        block.loaded_by = 2 * self.step + 1
        self._loads.append((block, self._host.read(group, hash)))
        return block

    def offload(self, block: Block) -> None:
        """Have the host keep it too, if nothing holds it and a step has filled it."""
        if self._host is None or block not in self._evictable or block.step == self.step:
            return
        assert block.hash is not None
        if not self._host.touch(block.group, block.hash):
            block.stored_by = 2 * self.step
            self._stores.append(block)

    def acquire(self, block: Block) -> None:
        """Hold a block that the prefix cache has."""
        if not block.ref_count:
            del self._evictable[block]
            self._shares[block.group].held += 1
        block.ref_count += 1

    def release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            share = self._shares[block.group]
            share.held -= 1
            if block.hash is None:
                share.blank[block.id] = None
            else:
                self._evictable[block] = None

    def cached(self, group: int, column: int, hash: int) -> Block | None:
        block = self._shares[group].by_hash.get(hash)
        if block is None and self._host is not None and self._host.has(group, hash):
            return Block(group, ON_HOST, column, step=0, ref_count=0, hash=hash)
        return block

    def cache(self, block: Block, hash: int) -> None:
        """It replaces an idle twin, which would be evicted sooner than the blocks that follow."""
        by_hash = self._shares[block.group].by_hash
        if (twin := by_hash.get(hash)) is not None:
            if twin.ref_count:
                return
            self._evict(twin)
        by_hash[hash], block.hash = block, hash

    def evict_first(self, block: Block) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def evict_last(self, block: Block) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def discard(self, hashes: set[int]) -> None:
        """Drop every group's blocks with these hashes, on the host too, but for those in use."""
        self._stores = [block for block in self._stores if block.hash not in hashes]
        for (group, share), hash in product(enumerate(self._shares), hashes):
            if (block := share.by_hash.get(hash)) is not None and not block.ref_count:
                self._evict(block)
            if self._host is not None:
                self._host.discard(group, hash)

    def evict_all(self) -> None:
        for block in list(self._evictable):
            self._evict(block)
        if self._host is not None:
            self._host.clear()
            self._stores.clear()

    def end_step(self) -> Transfers | None:
        transfers = self._transfers(self._host) if self._host else None
        self.moves, self._stores, self._loads, self.pending_transfer_id = [], [], [], 0
        self.step += 1
        return transfers

    def _transfers(self, host: HostPool) -> Transfers | None:
        stores, loads = array("i"), array("i")
        origins = {block: source for block, source, _ in reversed(self.moves)}
        for block in self._stores:
            assert block.hash is not None
            if (place := host.write(block.group, block.hash)) is not None:
                stores.extend((block.group, origins.get(block, block.id), place))
                if block in origins:  # it is read from the place that it has left
                    self._leave(block)
        for block, place in self._loads:
            if block.ref_count or block in self._evictable:  # or it has been evicted again
                loads.extend((block.group, block.id, place))
        host.end_step()
        if not (stores or loads or self.pending_transfer_id):
            return None
        return Transfers(stores.tobytes(), loads.tobytes(), 2 * self.step, self.pending_transfer_id)

    def _leave(self, block: Block) -> None:
        """Its memory will be written, which must not overtake a transfer."""
        self.pending_transfer_id = max(self.pending_transfer_id, block.loaded_by, block.stored_by)

    def _evict(self, block: Block) -> None:
        assert block.hash is not None
        if self._host is not None:
            self._leave(block)
        share = self._shares[block.group]
        del self._evictable[block], share.by_hash[block.hash]
        share.blank[block.id] = None

    def _find_blank(self, share: _Share) -> None:
        while not (share.blank or self._blank_pages):
            for other in self._shares:
                if len(other.blank) >= other.blocks_per_page:
                    self._vacate_page(other)
                    break
            else:
                self._evict(next(iter(self._evictable)))
        if not share.blank:
            first = self._blank_pages.pop() * share.blocks_per_page
            for id in reversed(range(first, first + share.blocks_per_page)):
                share.blank[id] = None

    def _vacate_page(self, share: _Share) -> None:
        """That of the last block to go blank, whose neighbours have probably gone with it."""
        last = share.blank.popitem()[0]
        page, size = last // share.blocks_per_page, share.blocks_per_page
        in_the_way = []
        for id in range(page * size, (page + 1) * size):
            if id in share.blank:
                del share.blank[id]
            elif id != last:
                in_the_way.append(share.by_id[id])
        for block in in_the_way:
            self._leave(block)
            source, block.id = block.id, share.blank.popitem()[0]
            share.by_id[block.id] = block
            self.moves.append((block, source, block.id))
        self._blank_pages.append(page)
