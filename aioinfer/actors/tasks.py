"""Background tasks that their owner can cancel all at once, and whose errors are never lost."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aioinfer.errors import AioinferError, typed

log = logging.getLogger(__name__)

T = TypeVar("T")


class Tasks:
    def __init__(self, on_error: Callable[[AioinferError], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        self._running.clear()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is not None and task in self._running:
            if not isinstance(error, AioinferError):
                log.error("Unforeseen error", exc_info=error)
            self._on_error(typed(error))
        self._running.discard(task)
