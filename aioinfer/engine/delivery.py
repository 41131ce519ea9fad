"""Wakes the readers of new tokens without keeping the GIL from the device's thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_SLICE = 32  # readers woken in one turn of the loop, which lets go of the GIL between turns
_ROUND = 0.08  # seconds in which all are woken, if slices have to grow for that on a busy loop


class Delivery:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[Callable[[], None]] = deque()
        self._next: asyncio.Handle | None = None
        self._sliced_at = 0.0
        """When a slice last left readers waiting."""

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
        due, now = self._due, time.monotonic()
        share = (now - self._sliced_at) / _ROUND if self._sliced_at else 0
        for _ in range(min(len(due), max(_SLICE, int(share * len(due))))):
            due.popleft()()
        self._sliced_at = now if due else 0
        self._next = self._loop.call_soon(self._wake_slice) if self._due else None
