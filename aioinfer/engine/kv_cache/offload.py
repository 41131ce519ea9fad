"""The prefix cache's second tier: which offloaded blocks host memory holds, and under which ids.

As on the device, a page belongs to one group at a time. Blocks are never moved here. A group that
needs another group's page takes the page of the least recently used block, and evicts all of it.
"""

from collections import OrderedDict
from collections.abc import Sequence

_Key = tuple[int, int]
"""A group, and a block's hash."""


class HostPool:
    def __init__(self, pages: int, blocks_per_page: Sequence[int]) -> None:
        self._pages = pages
        self._blocks_per_page = blocks_per_page
        self.clear()

    def clear(self) -> None:
        self._used_pages = 0
        self._ids: OrderedDict[_Key, int] = OrderedDict()  # in order of eviction
        self._hashes: list[dict[int, int]] = [{} for _ in self._blocks_per_page]  # by id
        self._blank: list[list[int]] = [[] for _ in self._blocks_per_page]
        self._pinned: set[tuple[int, int]] = set()  # groups and ids that this step copies

    def has(self, group: int, hash: int) -> bool:
        return (group, hash) in self._ids

    def touch(self, group: int, hash: int) -> bool:
        """Mark the block as recently used, and return whether the host has it."""
        if is_here := (group, hash) in self._ids:
            self._ids.move_to_end((group, hash))
        return is_here

    def read(self, group: int, hash: int) -> int:
        """Pin the block for a load in this step, and return its id on the host."""
        self._ids.move_to_end((group, hash))
        self._pinned.add((group, id := self._ids[group, hash]))
        return id

    def write(self, group: int, hash: int) -> int | None:
        """Return the id to store the block under, or None if it is here or there is no room."""
        if self.has(group, hash) or not (self._blank[group] or self._make_room(group)):
            return None
        id = self._ids[group, hash] = self._blank[group].pop()
        self._hashes[group][id] = hash
        self._pinned.add((group, id))
        return id

    def discard(self, group: int, hash: int) -> None:
        """Hide the block from lookups, and make its id the next to be reused."""
        if (id := self._ids.pop((group, hash), None)) is not None:
            unused_hash = self._hashes[group][id] = -1 - id
            self._ids[group, unused_hash] = id
            self._ids.move_to_end((group, unused_hash), last=False)

    def end_step(self) -> None:
        self._pinned.clear()

    def _make_room(self, group: int) -> bool:
        if self._used_pages < self._pages:
            page = self._used_pages
            self._used_pages += 1
        else:
            (owner, _), id = next(iter(self._ids.items()))
            page = id // self._blocks_per_page[owner]
            victims = range(id, id + 1) if owner == group else self._ids_in_page(owner, page)
            if any((owner, each) in self._pinned for each in victims):
                return False
            for each in victims:
                self._forget(owner, each)
            if owner == group:
                self._blank[group].append(id)
                return True
            self._blank[owner] = [id for id in self._blank[owner] if id not in victims]
        self._blank[group] += reversed(self._ids_in_page(group, page))
        return True

    def _ids_in_page(self, group: int, page: int) -> range:
        size = self._blocks_per_page[group]
        return range(page * size, (page + 1) * size)

    def _forget(self, group: int, id: int) -> None:
        if (hash := self._hashes[group].pop(id, None)) is not None:
            del self._ids[group, hash]
