"""Blocking work on a thread that no exit waits for, unlike those of an executor."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def in_daemon(work: Callable[[], T]) -> asyncio.Future[T]:
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], name="loader", daemon=True).start()
    return asyncio.wrap_future(result)
