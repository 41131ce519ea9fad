"""The aiohttp server: its routes, what surrounds every request, and how it stops."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from aioinfer.app import App, Model
from aioinfer.http import chat, completions, models
from aioinfer.http.errors import error_response, json_response
from aioinfer.http.gate import Gate

ModelHandler = Callable[[web.Request, Model], Awaitable[web.StreamResponse]]

MAX_BODY = 16 << 20
SEND_TIMEOUT = 30  # seconds for a client to take the rest of a finished reply
_LINGER = 0.25  # seconds for a connection that was just accepted, or just answered, to send more


class Server:
    def __init__(self, app: App, seamless: bool) -> None:
        self.gate = Gate(app, seamless)
        self._active = 0
        self._sites: list[web.SockSite] = []
        routes = web.Application(middlewares=[self._surround], client_max_size=MAX_BODY)
        routes.add_routes(
            [
                web.get("/health", self._health),
                web.get("/v1/models", self._with_model(models.list_all)),
                web.get("/v1/models/{id:.+}", self._with_model(models.retrieve)),
                web.post("/v1/completions", self._with_model(completions.create)),
                web.post("/v1/chat/completions", self._with_model(chat.create)),
            ]
        )
        routes.on_response_prepare.append(self._close_if_draining)
        self._runner = web.AppRunner(routes, handler_cancellation=True, access_log=None)

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        await self._runner.setup()
        for listener in listeners:  # copies, so that the listeners outlive this server
            site = web.SockSite(self._runner, listener.dup(), backlog=socket.SOMAXCONN)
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

    async def _until_idle(self) -> None:
        while self._active:  # noqa: ASYNC110 - an event would cost every request something
            await asyncio.sleep(0.01)

    async def _close_if_draining(self, request: web.Request, response: web.StreamResponse) -> None:
        """Only with the headers: a client that was not told would send its next request in vain."""
        if self.gate.draining:
            response.force_close()
            response.headers["Connection"] = "close"

    @web.middleware
    async def _surround(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._active += 1
        try:
            try:
                response = await handler(request)
            except ConnectionError:
                return web.Response(status=499)  # for nobody: the client has gone
            except Exception as error:
                response = error_response(error)
            await _finish(request, response)
            return response
        finally:
            self._active -= 1

    def _with_model(self, handler: ModelHandler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await handler(request, await self.gate.enter())

        return handle

    async def _health(self, request: web.Request) -> web.Response:
        health = self.gate.health()
        return json_response(health, 200 if health.status == "ready" else 503)


async def _finish(request: web.Request, response: web.StreamResponse) -> None:
    """Hand all of the reply to the kernel, or drop a client that does not take it."""
    if (transport := request.transport) is None or transport.is_closing():
        return
    transport.set_write_buffer_limits(0)
    try:
        with suppress(ConnectionError):
            async with asyncio.timeout(SEND_TIMEOUT):
                await response.prepare(request)
                await response.write_eof()
    except TimeoutError:
        transport.abort()
