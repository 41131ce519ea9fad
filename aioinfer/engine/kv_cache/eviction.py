"""The order in which a tier evicts: the least recently used first, but safe against scans.

A block is protected once it has been a hit, or if its conversation has come back before. While
protected blocks are recent and within their share of what can be evicted, the others go first. So
one pass over many one-off prompts evicts only its own blocks. Otherwise the order is plain LRU.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Generic, Protocol, TypeVar

_MAX_SHARE = 0.875
_MIN_SHARE = 0.5
_MAX_ADJUSTMENT = 0.05  # to the share, for one miss
_PROTECTED_NS = 30 * 60 * 10**9


class Protection:
    """The clock and the protected share, which the device's and the host's tiers have in common."""

    def __init__(self) -> None:
        self.share = _MAX_SHARE
        self.now = 0

    def tick(self) -> int:
        """Return the time in nanoseconds, and never the same time twice."""
        self.now = max(self.now + 1, time.time_ns())
        return self.now

    def on_miss(self, was_protected: bool, lost_share: float) -> None:
        """A conversation came back to evicted blocks. As in ARC, their kind gets more room."""
        change = min(lost_share, _MAX_ADJUSTMENT)
        share = self.share + (change if was_protected else -change)
        self.share = min(max(share, _MIN_SHARE), _MAX_SHARE)


class Evictable(Protocol):
    used_at: int
    is_protected: bool


T = TypeVar("T", bound=Evictable)


class EvictionOrder(Generic[T]):
    def __init__(self, protection: Protection) -> None:
        self.size = 0
        self._protection = protection
        self._protected_size = 0
        self._ordinary: OrderedDict[T, int] = OrderedDict()  # sizes, the oldest item first
        self._protected: OrderedDict[T, int] = OrderedDict()

    def __contains__(self, item: T) -> bool:
        return item in self._ordinary or item in self._protected

    def __iter__(self) -> Iterator[T]:
        return chain(self._ordinary, self._protected)

    def append(self, item: T, size: int) -> None:
        """Add an item as the most recently used."""
        item.used_at = self._protection.tick()
        self._insert(item, size)

    def prepend(self, item: T, size: int) -> None:
        """Add an item as the oldest of its kind."""
        self._insert(item, size).move_to_end(item, last=False)

    def remove(self, item: T) -> int:
        """Remove an item and return its size, or 0 if it was not in the order."""
        if not (size := self._ordinary.pop(item, 0)):
            size = self._protected.pop(item, 0)
            self._protected_size -= size
        self.size -= size
        return size

    def touch(self, item: T) -> None:
        if size := self.remove(item):
            self.append(item, size)

    def demote(self, item: T) -> None:
        """Make the item the next to be evicted."""
        if size := self.remove(item):
            item.is_protected = False
            item.used_at = 0
            self.prepend(item, size)

    def first(self) -> T | None:
        """The item to evict next."""
        ordinary = next(iter(self._ordinary), None)
        protected = next(iter(self._protected), None)
        if ordinary is None or protected is None:
            return ordinary or protected
        protection = self._protection
        is_spared = (
            self._protected_size <= protection.share * self.size
            and protected.used_at > protection.now - _PROTECTED_NS
        )
        return ordinary if is_spared or ordinary.used_at < protected.used_at else protected

    def _insert(self, item: T, size: int) -> OrderedDict[T, int]:
        items = self._ordinary
        if item.is_protected:
            items = self._protected
            self._protected_size += size
        items[item] = size
        self.size += size
        return items
