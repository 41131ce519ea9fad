"""The KV cache's memory: who holds each block, and which known prefixes the others still contain.

Memory comes in pages of one size. A page belongs to one group at a time, and holds a fixed number
of that group's blocks. When a group needs a page, and another's blank blocks add up to one, the few
blocks in the way are moved. So nothing is lost to fragments: what fits is a matter of counting,
and all groups' cached blocks compete in one order of eviction.

Steps run in the order they are scheduled. So a block can be shared as soon as the step that fills
it is scheduled, and moved or reused while a step that reads it is still in flight.
"""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct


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


class _Share:
    """The pages that one group has."""

    def __init__(self, blocks_per_page: int) -> None:
        self.blocks_per_page = blocks_per_page
        self.held = 0
        self.blank: dict[int, None] = {}  # last in, first out, so a CPU touches little memory
        self.by_id: dict[int, Block] = {}  # for the ids that are not blank
        self.by_hash: dict[int, Block] = {}


class BlockPool:
    def __init__(self, pages: int, blocks_per_page: Iterable[int]) -> None:
        self.step = 0
        self.moves: list[tuple[Block, int, int]] = []
        """Since the last step, in order: a block, the id that it left, and the one that it took."""
        self._pages = pages
        self._blank_pages = list(reversed(range(pages)))
        self._shares = [_Share(count) for count in blocks_per_page]
        self._evictable: OrderedDict[Block, None] = OrderedDict()  # the first is the next to go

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

    def cached(self, group: int, hash: int) -> Block | None:
        return self._shares[group].by_hash.get(hash)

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

    def evict_all(self) -> None:
        for block in list(self._evictable):
            self._evict(block)

    def _evict(self, block: Block) -> None:
        assert block.hash is not None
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
            source, block.id = block.id, share.blank.popitem()[0]
            share.by_id[block.id] = block
            self.moves.append((block, source, block.id))
        self._blank_pages.append(page)
