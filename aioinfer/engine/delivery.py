"""Decides when the readers of new tokens are woken.

Readers are woken in batches, so that the device's thread can get the GIL in between. With many
streams they are also woken less often than once a step. Each then reads several tokens, which share
one pass through the parser, one chunk and one write.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_MIN_BATCH = 32  # readers woken per iteration of the event loop, which releases the GIL after each
_MAX_SECONDS = 0.08  # on a busy loop, batches grow so that all readers are woken within this time

_UNMERGED_STREAMS = 256
_INTERVAL_PER_STREAM = 0.0002  # seconds, for each further stream
_MAX_INTERVAL = 0.16
_TIMER_RESOLUTION = 0.001


def merge_interval(streams: int) -> float:
    """The least seconds between two chunks of a stream, when the server has this many streams."""
    return min(_MAX_INTERVAL, max(0, streams - _UNMERGED_STREAMS) * _INTERVAL_PER_STREAM)


class Delivery:
    def __init__(self) -> None:
        self.streams_elsewhere = 0
        """The streams of the other replicas, whose chunks rank 0 has to write as well."""
        self._loop = asyncio.get_running_loop()
        self._due: deque[Callable[[], None]] = deque()
        self._held: list[Callable[[], None]] = []
        self._next_round_at = 0.0
        """When the held readers become due."""
        self._next: asyncio.Handle | None = None
        self._last_batch_at = 0.0
        """When a batch last left readers waiting, or 0."""

    @property
    def is_idle(self) -> bool:
        return not (self._due or self._held)

    def add(self, wake: Callable[[], None]) -> None:
        """Wake a reader at the next `start`."""
        self._due.append(wake)

    def hold(self, wake: Callable[[], None]) -> None:
        """Wake a reader in the next round. With few streams, every `start` begins a round."""
        self._held.append(wake)

    def start(self, within: float = 0) -> None:
        """Start waking now, or after `within` seconds unless `start` is called again first."""
        if self._next is not None:
            self._next.cancel()
            self._next = None
        if within and (self._due or self._held):
            self._next = self._loop.call_later(within, self._wake_batch)
        else:
            self._wake_batch()

    def _wake_batch(self) -> None:
        due = self._due
        now = time.monotonic()
        if self._held and now >= self._next_round_at:
            self._next_round_at = now + merge_interval(len(self._held) + self.streams_elsewhere)
            due.extend(self._held)
            self._held.clear()
        share = (now - self._last_batch_at) / _MAX_SECONDS if self._last_batch_at else 0
        for _ in range(min(len(due), max(_MIN_BATCH, int(share * len(due))))):
            due.popleft()()
        self._last_batch_at = now if due else 0
        self._next = None
        if due:
            self._next = self._loop.call_soon(self._wake_batch)
        elif self._held:
            wait = max(_TIMER_RESOLUTION, self._next_round_at - now)
            self._next = self._loop.call_later(wait, self._wake_batch)
