"""Thread pools for media work, in lanes, so that small jobs never wait for large ones."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from typing import Any, Literal, TypeVar

from aioinfer.base.fairness import FairExecutor

T = TypeVar("T")

MAX_SMALL_COST = 1 << 22
"""About a screenshot. A cost is a number of pixels, of samples, or of a file's bytes."""
MAX_MEDIUM_COST = 1 << 24
"""About a phone's photo. Larger images take gigabytes to decode, and so share a single thread."""
TURN_SECONDS = 0.05


class MediaThreads:
    """Three lanes for jobs of a known cost, and one each for decoding audio and video.

    Within a lane, clients take turns.
    """

    def __init__(self) -> None:
        self._by_cost = [FairExecutor(threads, "images") for threads in (2, 2, 1)]
        self._by_modality = {name: FairExecutor(2, name) for name in ("audio", "video")}

    async def run(self, cost: int, work: Callable[..., T], *args: Any) -> T:
        lane = self._by_cost[bisect_left((MAX_SMALL_COST, MAX_MEDIUM_COST), cost)]
        return await asyncio.get_running_loop().run_in_executor(lane, work, *args)

    async def stream(
        self, modality: Literal["audio", "video"], steps: Generator[T | None, None, None]
    ) -> AsyncIterator[T]:
        """Run a generator in short turns, and yield its items. A None only offers to end a turn.

        A compressed file's size and headers do not bound its cost, so no lane can be chosen for it.
        With turns, a long recording delays a short one little, and work stops when a client leaves.
        """
        lane = self._by_modality[modality]
        take_turn: Callable[[], tuple[list[T], bool]] = partial(_take_turn, steps)
        turn = lane.submit(take_turn)
        try:
            while True:
                items, is_finished = await asyncio.wrap_future(turn)
                for item in items:
                    yield item
                if is_finished:
                    return
                turn = lane.submit(take_turn)
        finally:  # frees the decoder, as soon as no thread is in it
            turn.add_done_callback(lambda _: steps.close())

    def close(self) -> None:
        for lane in (*self._by_cost, *self._by_modality.values()):
            lane.shutdown(wait=False, cancel_futures=True)


def _take_turn(steps: Iterator[T | None]) -> tuple[list[T], bool]:
    """Return the items of one turn, and whether the iterator is finished."""
    deadline = time.monotonic() + TURN_SECONDS
    items = []
    for item in steps:
        if item is not None:
            items.append(item)
        if time.monotonic() >= deadline:
            return items, False
    return items, True
