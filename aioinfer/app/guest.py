"""Starts and stops a model that has no server. Nothing here execs, exits or handles a signal."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aioinfer.actors.transport import next_fallback
from aioinfer.app.assembly import App, Model
from aioinfer.config.server import Config
from aioinfer.errors import TransportError


@asynccontextmanager
async def guest_app(config: Config) -> AsyncIterator[tuple[App, Model]]:
    """Yield once the model is ready. Leaving the block ends its requests and frees its devices."""
    app = App(config, guest=True)
    try:
        try:
            model = await app.start()
        except TransportError as error:  # `aioinfer serve` would retry, but that takes an exec
            if fallback := next_fallback(os.environ, str(error)):
                error.add_note(f"Set {fallback} to run {fallback.cost}.")
            raise
        yield app, model
    finally:
        await _despite_cancellation(asyncio.create_task(_close(app)))


async def _close(app: App) -> None:
    await app.save_kv_cache(app.config.shutdown_timeout)
    await app.close()
    if app.model is not None:
        app.model.control.close()


async def _despite_cancellation(closing: asyncio.Task[None]) -> None:
    """Wait for `closing` even if cancelled, and only then raise the cancellation.

    Closing has a deadline. If it were left running, the next model would find the device taken.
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
