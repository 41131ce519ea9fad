"""Wakes the readers of new tokens without keeping the GIL from the device's thread."""

import asyncio
from collections import deque
from collections.abc import Callable

_SLICE = 32  # readers woken in one turn of the loop, which lets go of the GIL between turns


class Delivery:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[Callable[[], None]] = deque()
        self._next: asyncio.Handle | None = None

    def add(self, wake: Callable[[], None]) -> None:
        self._due.append(wake)

    def start(self, within: float = 0) -> None:
        """Begin now, or after `within` seconds unless this is called again first."""
        if self._next is not None:
            self._next.cancel()
            self._next = None
        if within and self._due:
            self._next = self._loop.call_later(within, self._wake_slice)
        else:
            self._wake_slice()

    def _wake_slice(self) -> None:
        for _ in range(min(_SLICE, len(self._due))):
            self._due.popleft()()
        self._next = self._loop.call_soon(self._wake_slice) if self._due else None
