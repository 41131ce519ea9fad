"""Changes that must neither overlap nor be left half done."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class ExclusiveChanges:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._task: asyncio.Task[Any] | None = None  # the loop holds its tasks only weakly

    async def run(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run one change at a time. A change that has begun finishes even if its caller leaves."""
        await self.lock.acquire()
        task = asyncio.create_task(change())
        task.add_done_callback(self._on_done)
        self._task = task
        return await asyncio.shield(task)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        self.lock.release()
        if not task.cancelled():
            task.exception()  # asyncio would log an error if the caller has gone
