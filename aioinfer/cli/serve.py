"""`aioinfer serve`: start, serve until a signal or a fault, and stop."""

import asyncio
import logging
import shlex
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress

import orjson
import psutil

from aioinfer.actors.hosts.cluster import departure_error
from aioinfer.app.catalog import Catalog, ServedModel, SingleModel
from aioinfer.app.multi_model.catalog import MultiModel
from aioinfer.cli import process, systemd
from aioinfer.cli.keys_file import KeysFile
from aioinfer.cli.listeners import Listeners
from aioinfer.cli.runtime_flags import read_runtime_flags
from aioinfer.cli.systemd import Notifier
from aioinfer.config.server import Config
from aioinfer.http.server import Server

log = logging.getLogger(__name__)

_FINAL_DRAIN = 1  # seconds for clients to be told why their requests end


async def serve(
    config: Config, models: Sequence[Config], listeners: Listeners, notifier: Notifier
) -> None:
    """`models` is empty if the one model of `config` has the server to itself."""
    catalog: Catalog
    if models:
        catalog = MultiModel(config, models, read_runtime_flags, process.tune_for_serving)
    else:
        catalog = SingleModel(config, process.tune_for_serving)
    await _Run(catalog, listeners, notifier).run()


class _Run:
    def __init__(self, catalog: Catalog, listeners: Listeners, notifier: Notifier) -> None:
        self._config = catalog.config
        self._listeners = listeners
        self._notifier = notifier
        self._catalog = catalog
        self._server = Server(self._catalog, seamless=listeners.activated)
        self._signals = process.StopSignals()

    async def run(self) -> None:
        server = self._server
        if self._config.keys_file is not None:
            keys_file = KeysFile(self._config.keys_file, server.keyring)
            self._keys_watch = asyncio.create_task(keys_file.watch())
        await server.start(self._listeners.sockets)
        beat = systemd.heartbeat(self._config, self._liveness, self._notifier)
        self._heartbeat = asyncio.create_task(beat)
        try:
            if await self._unless_stopped(self._catalog.start()):
                self._announce()
                await self._until_stopped()
        finally:
            await self._catalog.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(server.drain(), _FINAL_DRAIN)
            await server.close()
        log.info("Stopped")

    async def _until_stopped(self) -> None:
        departure = self._catalog.departure
        host_left = await self._unless_stopped(asyncio.shield(departure))
        # If all hosts are being stopped, this host's own first signal may still be on its way.
        await self._drain(signals=2 if host_left else 1)
        if not self._signals.came:  # only the other host was stopped, so this one is to restart
            error = departure_error(departure.result())
            self._catalog.fail(error)
            raise error

    def _liveness(self) -> systemd.Liveness:
        catalog = self._catalog
        health = self._server.gate.health()
        failing = health.status == "failing"
        return systemd.Liveness(catalog.is_ready, catalog.ticks, health.summary(), failing)

    async def _unless_stopped(self, work: Awaitable[object], within: float | None = None) -> bool:
        """Return whether `work` ended before a signal or the time limit. A fault is raised."""
        task = asyncio.ensure_future(work)
        fault = self._catalog.fault
        await self._signals.wait(task, fault, within=within)
        if not task.cancel():
            task.result()
            return True
        if fault.done():
            raise fault.result()
        return False

    def _announce(self) -> None:
        self._server.gate.settle()
        self._notifier.notify(READY=1, STATUS="ready")
        url = self._listeners.urls[0]
        seconds = time.time() - psutil.Process().create_time()
        console = "" if url.startswith("unix:") else " Open that in a browser for the console."
        log.info("Ready at %s in %.1f s.%s Try: %s", url, seconds, console, self._example(url))

    def _example(self, url: str) -> str:
        models = self._catalog.models
        route, body = _first_request(models[0])
        named = {"model": models[0].config.model_names[0]} if len(models) > 1 else {}
        if body is None:
            fields = ["file=@speech.mp3", *map("=".join, named.items())]
            data = [word for field in fields for word in ("-F", field)]
        else:
            data = ["-d", orjson.dumps({**named, **body}).decode()]
        target = [url + route]
        if url.startswith("unix:"):
            target = ["--unix-socket", url.removeprefix("unix:"), f"http://localhost{route}"]
        if self._config.has_keys:
            target += ["-H", "Authorization: Bearer YOUR_KEY"]
        return shlex.join(["curl", *target, *data])

    async def _drain(self, signals: int) -> None:
        """Wait until the requests end, the time is up, or so many more `signals` have come."""
        timeout = self._config.shutdown_timeout
        log.info("Draining for up to %g s. A second signal stops at once.", timeout)
        self._notifier.notify(STOPPING=1, STATUS="draining", **systemd.extend_timeout(timeout))
        deadline = time.monotonic() + timeout
        for _ in range(signals):
            if await self._unless_stopped(self._server.drain(), deadline - time.monotonic()):
                seconds = deadline - time.monotonic()
                saves = [app.save_kv_cache(seconds) for app in self._catalog.apps]
                await self._unless_stopped(asyncio.gather(*saves))
                return
        log.warning("Ending the requests that are still running")


def _first_request(model: ServedModel) -> tuple[str, dict[str, object] | None]:
    if "transcribe" in model.tasks:
        return "/v1/audio/transcriptions", None
    if "generate" not in model.tasks:
        return "/v1/embeddings" if "embed" in model.tasks else "/classify", {"input": "Hello"}
    loaded = model.app and model.app.model
    if not (loaded and loaded.tokenizer.pretrained.chat_template):
        return "/v1/completions", {"prompt": "Hello", "max_tokens": 32}
    hello = {"role": "user", "content": "Hello"}
    return "/v1/chat/completions", {"messages": [hello], "max_tokens": 32}
