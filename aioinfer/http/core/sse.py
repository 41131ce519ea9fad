"""Server-sent events, written straight to the transport. A client is never waited for."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from aiohttp import HttpVersion11, web

MAX_UNREAD = 1 << 20  # bytes, beyond what the kernel buffers
_LAG_PAUSE = 0.05  # seconds in which tokens pile up for a client that lags, to share an event


def drop(transport: asyncio.Transport) -> None:
    """With a reset, or the kernel would keep what is unsent for as long as the client stays."""
    with suppress(OSError):
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
    transport.abort()


class WriteQueue:
    """A write leaves the processor's caches cold, so a slice of streams first makes its chunks."""

    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []

    def add(self, write: Callable[[], None]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._flush)
        self._due.append(write)

    def _flush(self) -> None:
        due, self._due = self._due, []
        for write in due:
            write()


WRITE_QUEUE = web.AppKey("write_queue", WriteQueue)


class EventStream:
    """Use it in `async with`. `keep_alive` is the most seconds of silence, or 0 for any."""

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
        if not self._chunked:  # only the connection's end can mark the stream's
            self.response.force_close()

    async def __aenter__(self) -> Self:
        await self.response.prepare(self._request)
        if self._keep_alive:
            self._timer = self._loop.call_later(self._keep_alive, self._break_silence)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def send(self, events: bytes = b"") -> None:
        """Now, after all that was paced. A stream must end with this."""
        self._unread()
        self._unsent += events
        self._write()

    def pace(self, events: bytes) -> Awaitable[None] | None:
        """Write in the loop's next turn, and return a pause if the client lags."""
        unread = self._unread()
        self._unsent += events
        self._writes.add(self._write)
        return asyncio.sleep(_LAG_PAUSE) if unread else None

    def _unread(self) -> int:
        """A client that has stopped reading is dropped."""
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

    def _break_silence(self) -> None:
        """With a comment, which clients skip. Proxies close a connection that stays quiet."""
        left = self._written_at + self._keep_alive - self._loop.time()
        if left <= 0:
            left = self._keep_alive
            if not self._transport.get_write_buffer_size():
                self._unsent += b": keep-alive\n\n"
                self._write()
        self._timer = self._loop.call_later(left, self._break_silence)
