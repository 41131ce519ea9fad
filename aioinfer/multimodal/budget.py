"""Bounds the memory that requests hold for images, from the first byte fetched to the reply's end.

A request keeps its pixels while it runs, since a preemption may need them again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.config.model import ModelConfig
from aioinfer.errors import OverloadedError

_MAX_DEFAULT_BYTES = 4 << 30


class PixelBudget(Shares):
    def __init__(self, config: ModelConfig) -> None:
        default = min(psutil.virtual_memory().total // 16, _MAX_DEFAULT_BYTES)
        super().__init__(config.max_queued_image_bytes or default)

    def check(self, client: str, more: int, held: int = 0) -> None:
        """Refuse `more` bytes to a request that has `held` some, unless it would be alone.

        A request must leave as much free as it takes. Large requests then leave room for small
        ones, also where a proxy makes all clients look like one.
        """
        if more and self.total > held and not self.has_room(client, more + (held + more)):
            raise OverloadedError(
                "The queue is full of images (--max-queued-image-bytes). Try again in a moment."
            )

    @contextmanager
    def reserve(self, size: int = 0) -> Iterator["Reservation"]:
        """Bytes for a request that the engine has yet to admit."""
        reservation = Reservation(self, CLIENT.get().name)
        try:
            reservation.grow(size)
            yield reservation
        finally:
            reservation.shrink(reservation.size)


class Reservation:
    def __init__(self, budget: PixelBudget, client: str) -> None:
        self.size = 0
        self._budget = budget
        self._client = client

    def grow(self, size: int) -> None:
        self._budget.check(self._client, size, self.size)
        self._budget.add(self._client, size)
        self.size += size

    def shrink(self, size: int) -> None:
        self._budget.add(self._client, -size)
        self.size -= size
