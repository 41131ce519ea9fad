"""The prefix cache's second tier: which blocks the host's memory holds, and in which of its places.

As on the device, a page belongs to one group at a time. Nothing is moved here: a group that needs
another's page takes that of its least recently used block, with all that is in it.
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
        self._ids: OrderedDict[_Key, int] = OrderedDict()  # the first is the next to go
        self._hashes: list[dict[int, int]] = [{} for _ in self._blocks_per_page]  # by id
        self._blank: list[list[int]] = [[] for _ in self._blocks_per_page]
        self._pinned: set[tuple[int, int]] = set()  # groups and ids that this step copies

    def has(self, group: int, hash: int) -> bool:
        return (group, hash) in self._ids

    def touch(self, group: int, hash: int) -> bool:
        """Return whether it is here. It is then the last to go."""
        if is_here := (group, hash) in self._ids:
            self._ids.move_to_end((group, hash))
        return is_here

    def read(self, group: int, hash: int) -> int:
        """Return its id."""
        self._ids.move_to_end((group, hash))
        self._pinned.add((group, id := self._ids[group, hash]))
        return id

    def write(self, group: int, hash: int) -> int | None:
        """Return where to copy it, or None if it is here already or the step has used all room."""
        if self.has(group, hash) or not (self._blank[group] or self._make_room(group)):
            return None
        id = self._ids[group, hash] = self._blank[group].pop()
        self._hashes[group][id] = hash
        self._pinned.add((group, id))
        return id

    def discard(self, group: int, hash: int) -> None:
        """Nothing finds the block any more, and its place is the next to be taken."""
        if (id := self._ids.pop((group, hash), None)) is not None:
            unused_hash = self._hashes[group][id] = -1 - id
            self._ids[group, unused_hash] = id
            self._ids.move_to_end((group, unused_hash), last=False)

    def end_step(self) -> None:
        self._pinned.clear()

    def _make_room(self, group: int) -> bool:
        if self._used_pages < self._pages:
            page, self._used_pages = self._used_pages, self._used_pages + 1
        else:
            (owner, _), id = next(iter(self._ids.items()))
            page = id // self._blocks_per_page[owner]
            places = range(id, id + 1) if owner == group else self._places(owner, page)
            if any((owner, each) in self._pinned for each in places):
                return False
            for each in places:
                self._forget(owner, each)
            if owner == group:
                self._blank[group].append(id)
                return True
            self._blank[owner] = [id for id in self._blank[owner] if id not in places]
        self._blank[group] += reversed(self._places(group, page))
        return True

    def _places(self, group: int, page: int) -> range:
        size = self._blocks_per_page[group]
        return range(page * size, (page + 1) * size)

    def _forget(self, group: int, id: int) -> None:
        if (hash := self._hashes[group].pop(id, None)) is not None:
            del self._ids[group, hash]
