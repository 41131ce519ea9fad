"""Starts and stops a model inside an application. Nothing here execs, exits or handles a signal."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aioinfer.actors.transport import next_fallback
from aioinfer.app.assembly import App
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.errors import TransportError
from aioinfer.library.keywords import to_config
from aioinfer.library.llm import LLM


@asynccontextmanager
async def open(model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> AsyncIterator[LLM]:
    """Load a model, and yield it once it is ready. `flags` are those of `aioinfer serve`.

    Leaving the block ends the running requests and the other ranks, and frees the device.
    """
    app = App(to_config({"model": model, **flags}), guest=True)
    try:
        try:
            ready = await app.start()
        except TransportError as error:  # `aioinfer serve` would retry, but that takes an exec
            if fallback := next_fallback(os.environ, str(error)):
                error.add_note(f"Set {fallback} to run {fallback.cost}.")
            raise
        yield LLM(ready, app.health)
    finally:
        await _despite_cancellation(asyncio.create_task(app.close()))


async def _despite_cancellation(closing: asyncio.Task[None]) -> None:
    """Wait for `closing` even if cancelled, and only then raise the cancellation.

    Closing has a deadline. If it were left running, the next `open` would find the device taken.
    """
    cancellation = None
    while not closing.done():
        try:
            await asyncio.wait([closing])
        except asyncio.CancelledError as error:
            cancellation = error
    closing.result()
    if cancellation is not None:
        raise cancellation
