"""Which adapters are on the device. An idle one gives way to another, least recently used first."""

from collections import OrderedDict


class Slots:
    """Steps run in order, so a slot can change hands while a step that reads it is in flight."""

    def __init__(self, count: int) -> None:
        self._slot_of: dict[int, int] = {}  # in the order that they came
        self._users = [0] * count
        self._idle: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(count))
        """Slots without users, and their adapters."""

    def has_room_for(self, adapter: int) -> bool:
        return adapter in self._slot_of or bool(self._idle)

    @property
    def longest_resident(self) -> int:
        return next(iter(self._slot_of))

    def take(self, adapter: int, swaps: list[tuple[int, int]]) -> int:
        """Return its slot, and note in `swaps` if it has to be copied there."""
        if (slot := self._slot_of.get(adapter)) is None:
            slot, before = self._idle.popitem(last=False)
            if before is not None:
                del self._slot_of[before]
            self._slot_of[adapter] = slot
            swaps.append((slot, adapter))
        self._idle.pop(slot, None)
        self._users[slot] += 1
        return slot

    def release(self, adapter: int) -> None:
        slot = self._slot_of[adapter]
        self._users[slot] -= 1
        if not self._users[slot]:
            self._idle[slot] = adapter
