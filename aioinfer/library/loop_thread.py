"""An event loop on a thread of its own, through which blocking code calls the engine."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import uvloop

from aioinfer.errors import UnavailableError

R = TypeVar("R")
T = TypeVar("T")

_TICK_SECONDS = 0.1


class LoopThread(Generic[R]):
    """Enters an async context on a new thread, and stays inside it until `close`.

    The caller's own thread may be running a loop, as a notebook's does.
    """

    def __init__(self, context: AbstractAsyncContextManager[R]) -> None:
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._has_ended = threading.Event()
        entered: Future[R] = Future()
        self._holding = self._loop.create_task(_hold(context, entered))
        self._thread = threading.Thread(target=self._serve, name="aioinfer", daemon=True)
        self._thread.start()
        try:
            self.resource = entered.result()
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T], on_tick: Callable[[], object] = bool) -> T:
        """Block until `work` ends, and call `on_tick` on this thread several times a second.

        An exception in this thread, such as Ctrl-C's, cancels the work and waits until it is gone.
        """
        if problem := self._problem():
            work.close()
            raise UnavailableError(problem)
        is_done = threading.Event()
        tasks: list[asyncio.Task[T]] = []

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(lambda _: is_done.set())

        def wait(on_tick: Callable[[], object]) -> None:
            while not (is_done.wait(_TICK_SECONDS) or self._has_ended.is_set()):
                on_tick()

        try:
            self._call(start)
            wait(on_tick)
        except BaseException:
            self._call(lambda: tasks[0].cancel() if tasks else is_done.set())
            wait(bool)
            raise
        if not is_done.is_set() or tasks[0].cancelled():
            raise UnavailableError("The model was shut down during the call.")
        return tasks[0].result()

    def close(self) -> None:
        """Leave the context and end the thread."""
        if os.getpid() == self._pid:
            self._call(self._holding.cancel)
            # The garbage collector can call this on any thread, even on the loop's own.
            if threading.current_thread() is not self._thread:
                self._has_ended.wait()

    def _problem(self) -> str | None:
        if os.getpid() != self._pid:
            return "The model belongs to the process that made it, and this one is a fork of that."
        return "The model has been shut down." if self._has_ended.is_set() else None

    def _call(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback)

    def _serve(self) -> None:
        loop = self._loop
        try:
            loop.run_until_complete(asyncio.wait([self._holding]))
            while remaining := asyncio.all_tasks(loop):
                for task in remaining:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(remaining))
            loop.close()
        finally:
            self._has_ended.set()


async def _hold(context: AbstractAsyncContextManager[R], entered: Future[R]) -> None:
    try:
        async with context as resource:
            entered.set_result(resource)
            await asyncio.Future()
    except Exception as error:
        if entered.done():
            raise
        entered.set_exception(error)
