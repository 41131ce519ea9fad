"""Typed messages over any stream socket, as length-prefixed msgpack frames."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

T = TypeVar("T")

_PREFIX = 4
MAX_FRAME = 256 << 20


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_PREFIX) + body


class Channel(asyncio.Protocol, Generic[T]):
    """Sending never waits. A frame that is not a `kind` closes the channel."""

    def __init__(
        self,
        kind: Any,
        on_message: Callable[[T], None],
        on_close: Callable[[str], None],
        max_frame: int = MAX_FRAME,
    ) -> None:
        self._max_frame = max_frame
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(kind)
        self._on_message = on_message
        self._on_close = on_close
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None
        self._reason = "closed its connection"

    async def open(self, connected: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, connected)

    def send(self, framed: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(framed)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self._reason)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _PREFIX:
            size = int.from_bytes(buffer[:_PREFIX])
            if size > self._max_frame:
                return self._refuse(f"a frame of {size} bytes")
            if len(buffer) < _PREFIX + size:
                break
            try:
                message = self._decoder.decode(buffer[_PREFIX : _PREFIX + size])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                return self._refuse(f"a malformed frame ({error})")
            del buffer[: _PREFIX + size]
            self._on_message(message)
        return None

    def _refuse(self, what: str) -> None:
        self._reason = f"sent {what}"
        self._buffer.clear()
        self.close()
