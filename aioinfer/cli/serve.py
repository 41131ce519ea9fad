"""`aioinfer serve`: start, serve until a signal or a fault, and stop."""

import asyncio
import logging
import shlex
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any

import orjson
import psutil
import uvloop

from aioinfer.actors.transport import next_fallback
from aioinfer.app import App, Model
from aioinfer.cli import exits, heartbeat, tuning
from aioinfer.cli.listeners import Listeners
from aioinfer.cli.systemd import Notifier
from aioinfer.config import Config
from aioinfer.errors import AioinferError, TransportError
from aioinfer.http.server import Server

log = logging.getLogger(__name__)

_ECHO = 0.1  # seconds; a signal to the group comes again from a parent that forwards it, like make
_LAST_WORDS = 1  # seconds for clients to be told why their requests end


def serve(config: Config, listeners: Listeners, environment: Mapping[str, str]) -> None:
    """Return after a clean stop. `environment` is the one that the process was started with."""
    notifier = Notifier()

    async def run() -> None:
        await _Run(config, listeners, notifier).run()

    try:
        uvloop.new_event_loop().run_until_complete(run())
    except AioinferError as error:
        notifier.notify(STATUS=error)
        if not (isinstance(error, TransportError) and (fallback := next_fallback(environment))):
            raise
        log.error("%s", error)
        log.warning("Starting over with %s=1, %s.", fallback.variable, fallback.cost)
        exits.start_over(
            {**environment, **listeners.environment, fallback.variable: "1"},
            keep=[each.fileno() for each in listeners.sockets],
        )


class _Run:
    def __init__(self, config: Config, listeners: Listeners, notifier: Notifier) -> None:
        self._config = config
        self._listeners = listeners
        self._notifier = notifier
        self._app = App(config)
        self._server = Server(self._app, seamless=listeners.activated)
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        self._signalled_at = 0.0

    async def run(self) -> None:
        app, server = self._app, self._server
        for number in exits.STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        exits.release_stop_signals()
        await server.start(self._listeners.sockets)
        self._heartbeat = asyncio.create_task(heartbeat.beat(app, server.gate, self._notifier))
        try:
            if await self._unless_stopped(app.start()):
                self._announce()
                await self._unless_stopped(asyncio.Event().wait())
                await self._drain()
        finally:
            await app.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(server.drain(), _LAST_WORDS)
        log.info("Stopped")

    def _on_signal(self) -> None:
        if time.monotonic() - self._signalled_at > _ECHO:
            self._signalled_at = time.monotonic()
            self._signals.put_nowait(None)

    async def _unless_stopped(self, work: Awaitable[object], within: float | None = None) -> bool:
        """Return whether `work` ended before a signal or the time limit. A fault is raised."""
        fault = self._app.leader.fault
        task, signalled = asyncio.ensure_future(work), asyncio.create_task(self._signals.get())
        contenders: list[asyncio.Future[Any]] = [task, signalled, fault]
        await asyncio.wait(contenders, timeout=within, return_when=asyncio.FIRST_COMPLETED)
        if not signalled.cancel() and task.done():
            self._signals.put_nowait(None)  # both at once: the signal is for the next wait
        if not task.cancel():
            task.result()
            return True
        if fault.done():
            raise fault.result()
        return False

    def _announce(self) -> None:
        tuning.once_ready()
        self._server.gate.settle()
        self._notifier.notify(READY=1, STATUS="ready")
        url, seconds = self._listeners.urls[0], time.time() - psutil.Process().create_time()
        log.info("Ready at %s in %.1f s. Try: %s", url, seconds, self._example(url))

    def _example(self, url: str) -> str:
        assert self._app.model is not None
        route, body = _first_request(self._app.model)
        target = [url + route]
        if url.startswith("unix:"):
            target = ["--unix-socket", url.removeprefix("unix:"), f"http://localhost{route}"]
        if self._config.api_key:
            target += ["-H", "Authorization: Bearer YOUR_KEY"]
        return shlex.join(["curl", *target, "-d", orjson.dumps(body).decode()])

    async def _drain(self) -> None:
        timeout = self._config.shutdown_timeout
        log.info("Draining for up to %g s. A second signal stops at once.", timeout)
        self._notifier.notify(STOPPING=1, STATUS="draining", **heartbeat.extension(timeout))
        if not await self._unless_stopped(self._server.drain(), timeout):
            log.warning("Ending the requests that are still running")


def _first_request(model: Model) -> tuple[str, dict[str, object]]:
    if "generate" not in model.tasks:
        return "/v1/embeddings" if "embed" in model.tasks else "/classify", {"input": "Hello"}
    if not model.tokenizer.pretrained.chat_template:
        return "/v1/completions", {"prompt": "Hello", "max_tokens": 32}
    hello = {"role": "user", "content": "Hello"}
    return "/v1/chat/completions", {"messages": [hello], "max_tokens": 32}
