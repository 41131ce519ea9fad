"""Server-sent events, written straight to the transport. A client is never waited for."""

from aiohttp import HttpVersion11, web

MAX_UNREAD = 1 << 20  # bytes, beyond what the kernel buffers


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

    async def open(self) -> None:
        await self.response.prepare(self._request)

    def send(self, events: bytes) -> bool:
        """Return whether the client keeps up. One that has stopped reading is dropped."""
        transport = self._transport
        if transport.is_closing():
            raise ConnectionResetError
        if (unread := transport.get_write_buffer_size()) > MAX_UNREAD:
            transport.abort()
            raise ConnectionResetError
        transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)
        return not unread
