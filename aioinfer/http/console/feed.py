"""Pushes health changes to open consoles, since a fault closes the port before their next poll."""

import asyncio
from contextlib import suppress

from aiohttp import web
from msgspec.json import encode

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import OverloadedError
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.sse import EventStream
from aioinfer.http.gate import Gate

MAX_LISTENERS = 64  # bounded, since listening needs no key; a browser's tabs share one
_INTERVAL = 0.25  # seconds


class HealthFeed:
    def __init__(self, gate: Gate, keep_alive: float) -> None:
        self.gate = gate
        self._keep_alive = keep_alive
        self._closed = asyncio.Event()
        self._listeners = Shares(MAX_LISTENERS)

    @property
    def listeners(self) -> int:
        return self._listeners.total

    async def listen(self, exchange: Exchange) -> web.StreamResponse:
        """Send the body of /health as an event whenever it changes."""
        if not self._listeners.has_room(client := CLIENT.get().name):
            raise OverloadedError(f"{self.listeners} consoles are open already.")
        with self._listeners.hold(client):
            async with EventStream(exchange.http, self._keep_alive) as events:
                last_sent = None
                while True:
                    health = self.gate.health_for(exchange.is_still_authorized)
                    if health != last_sent:
                        events.send(b"data: %b\n\n" % encode(health))
                        last_sent = health
                    if self._closed.is_set():
                        return events.response
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._closed.wait(), _INTERVAL)

    def close(self) -> None:
        """End every stream, after it has sent the server's final health."""
        self._closed.set()
