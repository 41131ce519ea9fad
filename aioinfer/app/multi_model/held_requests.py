"""The requests that wait for a model to load or wake."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import AioinferError, OverloadedError

T = TypeVar("T")

MAX_HELD_REQUESTS = 1024


class _Arrival(NamedTuple):
    at: float
    is_flex: bool


class HeldRequests(Generic[T]):
    """Each request waits for a ticket of type `T`, which it has to give back."""

    def __init__(self, on_change: Callable[[], None], give_back: Callable[[T], None]) -> None:
        self._on_change = on_change
        self._give_back = give_back
        self._arrivals: dict[asyncio.Future[T], _Arrival] = {}
        self._shares = Shares(MAX_HELD_REQUESTS)

    def __len__(self) -> int:
        return sum(1 for _ in self._pending())

    @property
    def since(self) -> float:
        """When the oldest request came, or infinity if none is held."""
        return next((each.at for each in self._pending()), math.inf)

    @property
    def are_all_flex(self) -> bool:
        return all(each.is_flex for each in self._pending()) and len(self) > 0

    async def wait(self, seconds: float | None) -> T | None:
        """Return a ticket, or None if the time runs out, or raise the error of `refuse_all`."""
        client = CLIENT.get().name
        if not self._shares.has_room(client):
            raise OverloadedError(f"{self._shares.total} requests wait for this model already.")
        waiter: asyncio.Future[T] = asyncio.Future()
        self._arrivals[waiter] = _Arrival(time.monotonic(), CLIENT.get().is_flex)
        try:
            with self._shares.hold(client):
                self._on_change()
                await asyncio.wait([waiter], timeout=seconds)
        except asyncio.CancelledError:
            if waiter.done() and waiter.exception() is None:  # let in just as the client left
                self._give_back(waiter.result())
            raise
        finally:
            self._arrivals.pop(waiter, None)
            if waiter.cancel():
                self._on_change()
        return None if waiter.cancelled() else waiter.result()

    def admit_all(self, make_ticket: Callable[[], T]) -> None:
        for waiter in self._take():
            waiter.set_result(make_ticket())

    def refuse_all(self, error: AioinferError) -> None:
        for waiter in self._take():
            waiter.set_exception(error)

    def move_to(self, other: "HeldRequests[T]") -> None:
        other._arrivals |= self._arrivals
        self._arrivals = {}

    def _pending(self) -> Iterator[_Arrival]:
        return (arrival for waiter, arrival in self._arrivals.items() if not waiter.done())

    def _take(self) -> list[asyncio.Future[T]]:
        waiters = [waiter for waiter in self._arrivals if not waiter.done()]
        self._arrivals = {}
        return waiters
