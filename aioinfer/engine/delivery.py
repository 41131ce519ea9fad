"""Wakes the readers of new tokens in batches, so that the device's thread can get the GIL."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_MIN_BATCH = 32  # readers woken per iteration of the event loop, which releases the GIL after each
_MAX_SECONDS = 0.08  # on a busy loop, batches grow so that all readers are woken within this time


class Delivery:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[Callable[[], None]] = deque()
        self._next: asyncio.Handle | None = None
        self._last_batch_at = 0.0
        """When a batch last left readers waiting, or 0."""

    def add(self, wake: Callable[[], None]) -> None:
        self._due.append(wake)

    def start(self, within: float = 0) -> None:
        """Start waking now, or after `within` seconds unless `start` is called again first."""
        if self._next is not None:
            self._next.cancel()
            self._next = None
        if within and self._due:
            self._next = self._loop.call_later(within, self._wake_batch)
        else:
            self._wake_batch()

    def _wake_batch(self) -> None:
        due = self._due
        now = time.monotonic()
        share = (now - self._last_batch_at) / _MAX_SECONDS if self._last_batch_at else 0
        for _ in range(min(len(due), max(_MIN_BATCH, int(share * len(due))))):
            due.popleft()()
        self._last_batch_at = now if due else 0
        self._next = self._loop.call_soon(self._wake_batch) if self._due else None
