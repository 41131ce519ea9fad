"""Server-sent events, written straight to the transport. A client is never waited for."""

import asyncio
import socket
import struct
from collections.abc import Awaitable
from contextlib import suppress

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


class EventStream:
    def __init__(self, request: web.Request) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._request = request
        self._transport = request.transport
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

    async def open(self) -> None:
        await self.response.prepare(self._request)

    def send(self, events: bytes) -> int:
        """Return the bytes that were still unread. A client that has stopped reading is dropped."""
        transport = self._transport
        if transport.is_closing():
            raise ConnectionResetError
        if (unread := transport.get_write_buffer_size()) > MAX_UNREAD:
            drop(transport)
            raise ConnectionResetError
        if events:  # an empty chunk would end the stream
            transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)
        return unread

    def pace(self, events: bytes) -> Awaitable[None] | None:
        """Send, and return a pause if the client lags."""
        return asyncio.sleep(_LAG_PAUSE) if self.send(events) else None
