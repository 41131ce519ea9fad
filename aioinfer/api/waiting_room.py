"""Lets calls from this process wait for room in the queue, where an HTTP client gets a 429."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from aioinfer.app.assembly import Model
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Request
from aioinfer.errors import OverloadedError

T = TypeVar("T")

_MAX_PREPARED = 32  # requests that hold tokens and pixels, and that the engine has not seen
# A stream that nobody reads makes room without ending, so the first in line also polls.
_RECHECK_SECONDS = 0.5


class WaitingRoom:
    """Any number of calls may wait here. Only a bounded number of them hold prepared prompts."""

    def __init__(self, model: Model) -> None:
        self._engine = model.engine
        self._preparing = asyncio.Semaphore(_MAX_PREPARED)
        self._calling = asyncio.Semaphore(
            model.engine.limits.max_num_seqs + model.config.max_queued_requests
        )
        self._line = asyncio.Lock()
        self._ended = asyncio.Semaphore(0)
        """Counts the calls that ended while others stood in line. Each is worth one more try."""

    @asynccontextmanager
    async def generate(
        self, prepare: Callable[[], Awaitable[Request]]
    ) -> AsyncIterator[Generation]:
        """Queue the request that `prepare` makes. Leaving the block aborts what is unfinished."""
        generation = await self._queue(prepare)
        try:
            with generation:
                yield generation
        finally:
            self._count_end()

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Run a call that queues its own work, again and again until it finds room."""
        async with self._calling:
            while True:
                is_refused = False
                try:
                    return await attempt()
                except OverloadedError:
                    is_refused = True
                finally:
                    if not is_refused:
                        self._count_end()
                async with self._line:
                    await self._wait_for_an_end()

    async def _queue(self, prepare: Callable[[], Awaitable[Request]]) -> Generation:
        """The first in line keeps its turn, so that small requests cannot starve a large one."""
        async with self._preparing:
            request = None
            with suppress(OverloadedError):  # the budget for pixels is spent
                request = await prepare()
            async with self._line:
                while True:
                    with suppress(OverloadedError):
                        request = request or await prepare()
                        self._engine.check_room(request.choices, request.prompt_tokens)
                        return self._engine.generate(request)
                    await self._wait_for_an_end()

    async def _wait_for_an_end(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECHECK_SECONDS):
                await self._ended.acquire()

    def _count_end(self) -> None:
        if self._line.locked():
            self._ended.release()
