"""The threads that decode images, in lanes by cost, so that no small job waits for a large one."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, TypeVar

from aioinfer.base.fairness import FairExecutor

T = TypeVar("T")

SMALL = 1 << 22
"""The pixels of a screenshot, or as many bytes of a file."""
MEDIUM = 1 << 24
"""The pixels of a phone's photo. Larger images take gigabytes, and so share a single thread."""


class ImageThreads:
    """Within each lane, clients take turns."""

    def __init__(self) -> None:
        self._lanes = [FairExecutor(threads, "images") for threads in (2, 2, 1)]

    async def run(self, cost: int, work: Callable[..., T], *args: Any) -> T:
        lane = self._lanes[bisect_left((SMALL, MEDIUM), cost)]
        return await asyncio.get_running_loop().run_in_executor(lane, work, *args)

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)
