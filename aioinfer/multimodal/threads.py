"""Thread pools for image work, one lane per cost class, so small jobs never wait for large ones."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, TypeVar

from aioinfer.base.fairness import FairExecutor

T = TypeVar("T")

MAX_SMALL_COST = 1 << 22
"""About a screenshot. A cost is a number of pixels, or of a file's bytes."""
MAX_MEDIUM_COST = 1 << 24
"""About a phone's photo. Larger images take gigabytes to decode, and so share a single thread."""


class ImageThreads:
    """Three lanes, for small, medium and large jobs. Within a lane, clients take turns."""

    def __init__(self) -> None:
        self._lanes = [FairExecutor(threads, "images") for threads in (2, 2, 1)]

    async def run(self, cost: int, work: Callable[..., T], *args: Any) -> T:
        lane = self._lanes[bisect_left((MAX_SMALL_COST, MAX_MEDIUM_COST), cost)]
        return await asyncio.get_running_loop().run_in_executor(lane, work, *args)

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)
