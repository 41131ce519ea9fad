"""Receives request bodies, within limits on size, time and the memory that all of them take."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from aioinfer.config import Config
from aioinfer.errors import OverloadedError, RequestError

_LARGEST_AT_ONCE = 16  # so many bodies of the largest size may be held at one time


class Bodies:
    def __init__(self, config: Config) -> None:
        self._largest = config.max_body_bytes
        self._timeout = config.client_timeout
        self._room = max(256 << 20, _LARGEST_AT_ONCE * config.max_body_bytes)

    @asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[bytearray]:
        """The body counts against the shared limit until the block ends."""
        self._check_size(request.content_length or 0)
        body = bytearray()
        try:
            await self._read(request, body)
            yield body
        finally:
            self._room += len(body)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                while chunk := await request.content.readany():  # already decompressed
                    self._check_size(len(body) + len(chunk))
                    if len(chunk) > self._room:
                        raise OverloadedError("Too many large requests. Try again in a moment.")
                    body += chunk
                    self._room -= len(chunk)
        except TimeoutError:
            message = f"The body did not arrive within {self._timeout:g} s."
            raise web.HTTPRequestTimeout(text=message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError(
                "The body does not match its Content- or Transfer-Encoding."
            ) from None

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            message = f"The body is over the limit of {self._largest:,} bytes (--max-body-bytes)."
            raise web.HTTPRequestEntityTooLarge(self._largest, size, text=message)
