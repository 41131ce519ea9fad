"""Bounds the memory that requests hold for media, from the first byte fetched to the reply's end.

A request keeps its pixels while it runs, because it needs them again if it is preempted.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.config.model import ModelConfig
from aioinfer.errors import OverloadedError, RequestError

MAX_DEFAULT_BYTES = 4 << 30


class MediaBudget(Shares):
    """The bytes of files, pixels and samples that each client's requests hold."""

    def __init__(self, config: ModelConfig) -> None:
        default = min(psutil.virtual_memory().total // 16, MAX_DEFAULT_BYTES)
        super().__init__(config.max_queued_image_bytes or default)

    def check(self, client: str, size: int, held: int = 0) -> None:
        """Raise OverloadedError unless a request that already holds `held` bytes may take `size`
        more.

        The request must leave as many bytes free as it will hold, so that large requests leave room
        for small ones even when a proxy makes all clients look like one. A request that is the only
        holder is always allowed.
        """
        is_only_holder = self.total <= held
        headroom = held + size
        if size and not is_only_holder and not self.has_room(client, size + headroom):
            raise OverloadedError(
                "The queue is full of images (--max-queued-image-bytes). Try again in a moment."
            )

    def check_batch(self, size: int) -> None:
        """Refuse a request whose several prompts have more pixels than the whole budget.

        The only holder passes `check`, and the model's length bounds the pixels of just one prompt.
        """
        if size > self._limit:
            raise RequestError(
                f"The request's images take more than {self._limit:,} bytes of pixels "
                "(--max-queued-image-bytes). Split it.",
                "messages",
            )

    @contextmanager
    def reserve(self, size: int = 0) -> Iterator["Reservation"]:
        """Hold bytes for a request that the engine has not admitted yet, until the block ends."""
        reservation = Reservation(self, CLIENT.get().name)
        try:
            reservation.grow(size)
            yield reservation
        finally:
            reservation.shrink(reservation.size)


class Reservation:
    """The bytes of the budget that one request holds."""

    def __init__(self, budget: MediaBudget, client: str) -> None:
        self.size = 0
        self._budget = budget
        self._client = client

    def grow(self, size: int) -> None:
        self._budget.check(self._client, size, self.size)
        self._budget.add(self._client, size)
        self.size += size

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Release whatever the block reserves, when it ends."""
        size = self.size
        try:
            yield
        finally:
            self.shrink(self.size - size)

    def shrink(self, size: int) -> None:
        self._budget.add(self._client, -size)
        self.size -= size
