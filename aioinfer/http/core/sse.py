"""Server-sent events, written straight to the transport so that no slow client is waited for."""

import asyncio
import math
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from aiohttp import HttpVersion11, web
from msgspec.json import encode

DONE = b"data: [DONE]\n\n"
"""The last event of a stream of completions or of a transcript."""
MAX_UNREAD = 1 << 20  # bytes, beyond what the kernel buffers
# Seconds to let tokens pile up for a lagging client, so that they share one event.
_LAG_PAUSE = 0.05
_MAX_STALL_SECONDS = 10


def data_event(body: object) -> bytes:
    """An event with no name, whose data is `body` as JSON."""
    return b"data: %b\n\n" % encode(body)


def drop(transport: asyncio.Transport) -> None:
    """Reset the connection. After a normal close, the kernel would keep the unsent data."""
    with suppress(OSError):
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
    transport.abort()


class WriteQueue:
    """Defers writes to the event loop's next iteration.

    A write evicts the CPU's caches, so a batch of streams first encodes all of its chunks.
    """

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def add(self, write: Callable[[], None]) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(write)

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        for write in pending:
            write()


WRITE_QUEUE = web.AppKey("write_queue", WriteQueue)


class EventStream:
    """One response of server-sent events, for use in `async with`.

    A comment is sent after `keep_alive` seconds of silence, unless that is 0.
    """

    def __init__(self, request: web.Request, keep_alive: float) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._request = request
        self._transport = request.transport
        self._writes = request.app[WRITE_QUEUE]
        self._loop = asyncio.get_running_loop()
        self._keep_alive = keep_alive
        self._timer: asyncio.TimerHandle | None = None
        self._written_at = 0.0
        self._unsent = b""
        self._chunked = request.version >= HttpVersion11
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        # HTTP/1.0 ends a stream by closing the connection.
        if not self._chunked:
            self.response.force_close()

    async def __aenter__(self) -> Self:
        await self.response.prepare(self._request)
        if self._keep_alive:
            self._timer = self._loop.call_later(self._keep_alive, self._send_keep_alive)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def send(self, events: bytes = b"") -> None:
        """Write now, after whatever `pace` has queued. A stream must end with this call."""
        self._check_backlog()
        self._unsent += events
        self._write()

    def pace(self, events: bytes) -> Awaitable[None] | None:
        """Write in the loop's next iteration. If the client lags, return a pause to await."""
        unread = self._check_backlog()
        self._unsent += events
        self._writes.add(self._write)
        return asyncio.sleep(_LAG_PAUSE) if unread else None

    async def drain(self) -> None:
        """Wait while a client reads an event that is over MAX_UNREAD by itself.

        A client that stops reading is dropped by the next write.
        """
        least_unread = math.inf
        deadline = 0.0
        while (unread := self._transport.get_write_buffer_size()) > MAX_UNREAD:
            if unread < least_unread:
                least_unread = unread
                deadline = self._loop.time() + _MAX_STALL_SECONDS
            elif self._loop.time() > deadline:
                return
            await asyncio.sleep(_LAG_PAUSE)

    def _check_backlog(self) -> int:
        """Return the bytes that wait for the client.

        A client that has stopped reading is dropped.
        """
        transport = self._transport
        if transport.is_closing():
            raise ConnectionResetError
        if (unread := transport.get_write_buffer_size()) > MAX_UNREAD:
            drop(transport)
            raise ConnectionResetError
        return unread

    def _write(self) -> None:
        events, self._unsent = self._unsent, b""
        if events and not self._transport.is_closing():  # an empty chunk would end the stream
            chunk = b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events
            self._transport.write(chunk)
            if self._keep_alive:
                self._written_at = self._loop.time()

    def _send_keep_alive(self) -> None:
        """Send a comment, which clients skip, since proxies close a connection that stays quiet."""
        left = self._written_at + self._keep_alive - self._loop.time()
        if left <= 0:
            left = self._keep_alive
            if not self._transport.get_write_buffer_size():
                self._unsent += b": keep-alive\n\n"
                self._write()
        self._timer = self._loop.call_later(left, self._send_keep_alive)
