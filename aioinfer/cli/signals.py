"""SIGINT and SIGTERM, as something to wait for."""

import asyncio
import time
from typing import Any

from aioinfer.cli import exits

_ECHO = 0.1  # seconds; a signal to the group comes again from a parent that forwards it, like make


class StopSignals:
    """Make it on a running loop."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[None] = asyncio.Queue()
        self._last = 0.0
        for number in exits.STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        exits.release_stop_signals()

    @property
    def came(self) -> bool:
        return self._last > 0

    async def wait(self, *others: asyncio.Future[Any], within: float | None = None) -> None:
        """Until the next signal, the time limit, or the end of any of `others`."""
        signalled = asyncio.create_task(self._queue.get())
        await asyncio.wait([signalled, *others], timeout=within, return_when="FIRST_COMPLETED")
        if not signalled.cancel() and any(other.done() for other in others):
            self._queue.put_nowait(None)  # both at once: the signal is for the next wait

    def _on_signal(self) -> None:
        if time.monotonic() - self._last > _ECHO:
            self._last = time.monotonic()
            self._queue.put_nowait(None)
