"""Tells open pages how the server is. After a fault, the port closes before their next poll."""

import asyncio
from contextlib import suppress

from aiohttp import web
from msgspec.json import encode

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import OverloadedError
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.sse import EventStream
from aioinfer.http.gate import Gate

MAX_LISTENERS = 64  # a browser has one for all its tabs, and they need no key
_INTERVAL = 0.25  # seconds


class HealthFeed:
    def __init__(self, gate: Gate, keep_alive: float) -> None:
        self._gate = gate
        self._keep_alive = keep_alive
        self._closed = asyncio.Event()
        self._listeners = Shares(MAX_LISTENERS)

    @property
    def listeners(self) -> int:
        return self._listeners.total

    async def listen(self, exchange: Exchange) -> web.StreamResponse:
        """An event has the body of /health, whenever that has changed."""
        if not self._listeners.has_room(client := CLIENT.get().name):
            raise OverloadedError(f"{self.listeners} consoles are open already.")
        with self._listeners.hold(client):
            async with EventStream(exchange.http, self._keep_alive) as events:
                last_sent = None
                while True:
                    health = self._gate.health_for(exchange.is_authorized)
                    if health != last_sent:
                        events.send(b"data: %b\n\n" % encode(health))
                        last_sent = health
                    if self._closed.is_set():
                        return events.response
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._closed.wait(), _INTERVAL)

    def close(self) -> None:
        """Each stream then ends with the server's last words."""
        self._closed.set()
