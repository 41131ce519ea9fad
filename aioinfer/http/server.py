"""The aiohttp server: the middleware around every request, and the way that it drains and stops."""

import asyncio
import logging
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from aioinfer.app.assembly import Model
from aioinfer.app.catalog import Catalog
from aioinfer.base.fairness import CLIENT
from aioinfer.engine.request import REQUEST_ID
from aioinfer.http.access import Clients, tls_context, unauthorized
from aioinfer.http.console import Console
from aioinfer.http.console.feed import HealthFeed
from aioinfer.http.core.body import decode
from aioinfer.http.core.errors import describe, error_response
from aioinfer.http.core.exchange import EXCHANGE, Exchange
from aioinfer.http.core.sse import WRITE_QUEUE, WriteQueue, drop
from aioinfer.http.core.uploads import Uploads
from aioinfer.http.gate import Gate
from aioinfer.http.messages import output as messages
from aioinfer.http.metrics import Metrics
from aioinfer.http.model_choice import choose_model
from aioinfer.http.origins import Origins
from aioinfer.http.reference import Reference
from aioinfer.http.routes import Route, all_routes
from aioinfer.http.status import Status
from aioinfer.http.training.routes import training_routes

log = logging.getLogger(__name__)

_LINGER = 0.25  # seconds for a connection that was just accepted, or just answered, to send more
_CLIENT_GONE = 499


class Server:
    def __init__(self, catalog: Catalog, seamless: bool) -> None:
        self.gate = Gate(catalog, seamless)
        self._catalog = catalog
        self._config = config = catalog.config
        self._tls = tls_context(config)
        self._clients = Clients(config)
        self.keyring = self._clients.keyring
        self._origins = Origins(config)
        self._uploads = Uploads(config)
        self._metrics = Metrics(catalog, self.keyring)
        self._feed = HealthFeed(self.gate, config.keep_alive)
        self._tracer = None
        if config.otlp_traces_endpoint:
            from aioinfer.http.traces import Tracer  # imports an optional extra

            self._tracer = Tracer(config)
        self._active = 0
        self._sites: list[web.SockSite] = []

        site = web.Application(middlewares=[self._middleware])
        site[WRITE_QUEUE] = WriteQueue()
        site.on_response_prepare.append(self._add_headers)
        root = f"/{config.root_path.strip('/')}".rstrip("/") if config.root_path else ""
        routes = self._routes = all_routes(config, Status(self.gate, self._metrics))
        training = training_routes(config)
        documented = routes + (training if config.server_dev_mode else [])
        pages = Reference(documented, root, catalog).routes + Console(root, self._feed).routes
        documented += pages  # the reference lists itself too
        routes = routes + training + pages
        # A proxy may or may not strip the root path.
        added = [
            (prefix + path, route)
            for prefix in {"", root}
            for route in routes
            for path in (route.path, *route.aliases)
        ]
        site.add_routes(web.route(r.method, path, partial(self._handle, r)) for path, r in added)
        self._public = {path for path, route in added if route.needs == "nothing"}
        self._anthropic_paths = messages.PATH, root + messages.PATH
        self._runner = web.AppRunner(
            site,
            handler_cancellation=True,
            access_log=None,
            logger=_protocol_log(),
            keepalive_timeout=config.client_timeout,  # also bounds the wait for headers
        )

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        await self._runner.setup()
        self._observer = asyncio.create_task(self._metrics.observe())
        self._descriptor_watch = asyncio.create_task(_warn_of_descriptors())
        # Sites get duplicates, so that the listeners outlive this server.
        for listener in listeners:
            site = web.SockSite(
                self._runner, listener.dup(), ssl_context=self._tls, backlog=socket.SOMAXCONN
            )
            self._sites.append(site)
            await site.start()

    async def drain(self) -> None:
        """Take no more work, and return once every reply has been sent."""
        if not self.gate.draining:
            self.gate.draining = True
            self.gate.settle()
            if self.gate.seamless:  # new connections queue in the kernel, for the next server
                for site in self._sites:
                    await site.stop()
                await self._until_idle()
                await asyncio.sleep(_LINGER)
        await self._until_idle()

    async def close(self) -> None:
        self._feed.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(_until(lambda: not self._feed.listeners), _LINGER)
        if self._tracer:
            await self._tracer.close()

    async def _until_idle(self) -> None:
        await _until(lambda: self._active <= self._feed.listeners)

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        exchange = request[EXCHANGE] = Exchange(request)
        public = request.path in self._public
        status = _CLIENT_GONE
        self._active += 1
        try:
            try:
                response = await self._admit(request, handler, public)
            except ConnectionError:
                return web.Response(status=_CLIENT_GONE)
            except Exception as error:
                response = self._error_response(exchange, error)
            status = response.status
            await _flush_response(request, response, self._config.client_timeout)
            await self._uploads.discard_rest(request)
            return response
        finally:
            self._active -= 1
            if not public:
                self._metrics.requests.record(exchange, status)
            if self._tracer and not public:
                exchange.trace_id = self._tracer.record(exchange, status)
            quiet = public or self._config.disable_access_log
            exchange.log(logging.DEBUG if quiet else logging.INFO, status)
            del request[EXCHANGE]  # they refer to each other, and would wait for a full collection

    def _error_response(self, exchange: Exchange, error: Exception) -> web.Response:
        """The path picks the format, since a bad key or method is refused before routing."""
        exchange.record_error(error)
        if exchange.http.path.startswith(self._anthropic_paths):
            return error_response(error, *messages.describe(error, exchange.id))
        return error_response(error, *describe(error))

    async def _admit(
        self, request: web.Request, handler: Handler, public: bool
    ) -> web.StreamResponse:
        """Check the API key and the origin, set the current client, and call the handler."""
        if (preflight := self._origins.preflight(request)) is not None:
            return preflight
        key = request[EXCHANGE].meter.key = self._clients.key_of(request)
        is_authorized = request[EXCHANGE].is_authorized = self._clients.is_authorized(key)
        if not (public or is_authorized):
            raise unauthorized()
        if not key:
            await self._origins.check(request)
        CLIENT.set(self._clients.identify(request, key))
        return await handler(request)

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        exchange = request[EXCHANGE]
        if route.needs in ("nothing", "key"):
            return await route.handler(exchange)
        await self.gate.enter()
        if route.guard is not None:
            route.guard()
        catalog = self._catalog
        if route.needs == "catalog":
            if route.body is None:
                return await route.handler(exchange, catalog)
            async with self._receive(exchange, route) as body:
                return await route.handler(exchange, catalog, body)
        if route.body is None:
            async with catalog.find(request.query.get("model")).use() as model:
                return await route.handler(exchange, model)
        if only_model := catalog.only_model:  # refuse early, before the body is read
            self._check(route, only_model)
        with self.gate.track(only_model if route.is_queued else None), exchange.meter.measure():
            async with self._receive(exchange, route) as body:
                served = await choose_model(catalog, request, body, route.task)
                if route.task and served.tasks and not only_model:  # or it is woken in vain
                    route.check_task(served, self._routes)
                    exchange.meter.require_tokens()
                async with served.use() as model:
                    if model is not only_model:
                        self._check(route, model)
                    with self.gate.hold_place(model) if route.is_queued else nullcontext():
                        return await route.handler(exchange, model, body)

    @asynccontextmanager
    async def _receive(self, exchange: Exchange, route: Route) -> AsyncIterator[Any]:
        """A body is JSON, unless its type has a `from_upload`, as that of a multipart form does."""
        async with self._uploads.receive(exchange.http) as body:
            if self._config.enable_log_requests:
                exchange.body = body[: self._config.max_log_len].decode(errors="replace")
            from_upload = getattr(route.body, "from_upload", None)
            reading = from_upload(exchange.http, body) if from_upload else decode(body, route.body)
            exchange.merge_scheduling(decoded := await reading)
            if not exchange.is_still_authorized:  # revoked while the body was on its way
                raise unauthorized()
            REQUEST_ID.set(exchange.id)
            yield decoded

    def _check(self, route: Route, model: Model) -> None:
        if route.task is not None:
            route.check_task(model, self._routes)
            model.engine.check_room()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if exchange := request.get(EXCHANGE):
            exchange.mark(response)
            if request.path.startswith(self._anthropic_paths):
                response.headers["Request-Id"] = exchange.id
        self._origins.mark(request, response)
        # A draining server closes a connection only with a reply that says so, or the client would
        # send its next request in vain.
        if self.gate.draining:
            response.force_close()
            response.headers["Connection"] = "close"


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - an event would cost every request something
        await asyncio.sleep(0.01)


async def _flush_response(
    request: web.Request, response: web.StreamResponse, seconds: float
) -> None:
    """Write the whole reply to the socket, or drop a client that does not read it in time."""
    if (transport := request.transport) is None or transport.is_closing():
        return
    if not request.secure:  # a TLS transport with a buffer limit of 0 never resumes
        transport.set_write_buffer_limits(0)
    try:
        with suppress(ConnectionError):
            async with asyncio.timeout(seconds):
                await response.prepare(request)
                await response.write_eof()
    except TimeoutError:
        drop(transport)


async def _warn_of_descriptors() -> None:
    """Warn once if file descriptors run out, since libuv then closes new connections silently."""
    with suppress(OSError):
        while True:
            os.close(os.eventfd(0))
            await asyncio.sleep(0.5)
    log.warning(
        "All %d file descriptors are in use, so new connections are being closed. Raise the hard "
        "limit: LimitNOFILE= in a unit, or `ulimit -n`.",
        resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )


def _protocol_log() -> logging.Logger:
    """A logger for aiohttp that drops the errors which clients cause.

    aiohttp would log a traceback, with the bytes received, for each malformed request, and for each
    client that leaves before its `100 Continue`.
    """

    def is_our_fault(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(
            error, HttpProcessingError | web.RequestPayloadError | ConnectionError
        )

    filtered = logging.getLogger("aiohttp.server").getChild("aioinfer")
    filtered.filters = [is_our_fault]
    return filtered
