"""Receives requests' bodies, within limits on size, time and the memory that all of them take."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.config.server import Config
from aioinfer.errors import OverloadedError, RequestError

_MAX_FULL_BODIES = 16  # the memory limit has room for this many bodies of the largest size
_AUDIO_PATHS = "/v1/audio/transcriptions", "/v1/audio/translations"
_SMALL_BODY = 1 << 20
_SMALL_RESERVE = 64 << 20  # bytes beyond the limit, which only small bodies may use
_PROGRESS_BYTES = 64 << 10
# An upload has stalled if it has not grown by `_PROGRESS_BYTES` in this time.
_STALL_SECONDS = 1


@dataclass(eq=False)
class _Upload:
    client: str
    declared_size: int
    is_audio: bool
    deadline: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    progressed_at: float = field(default_factory=time.monotonic)
    is_evicted: bool = False


class Uploads:
    """Reads bodies.

    When memory is short, an unfinished upload that has stalled, or is larger than the newcomer, is
    evicted.

    A few compressed kilobytes can unpack to the largest size, and then stall. A share for each
    client is not enough against that, since clients behind one proxy cannot be told apart.
    """

    def __init__(self, config: Config) -> None:
        self._max_body_bytes = config.max_body_bytes
        self._max_audio_bytes = config.max_audio_bytes
        self._timeout = config.client_timeout
        largest_bodies = _MAX_FULL_BODIES * config.max_body_bytes, 4 * config.max_audio_bytes
        self._memory = Shares(max(256 << 20, *largest_bodies))
        self._unfinished: set[_Upload] = set()

    @asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[bytearray]:
        """Yield the request's body, which counts against the memory limit until the block ends."""
        declared_size = request.content_length or 0
        is_audio = request.path.endswith(_AUDIO_PATHS)
        self._check_size(declared_size, is_audio)
        upload = _Upload(CLIENT.get().name, declared_size, is_audio, asyncio.timeout(self._timeout))
        try:
            await self._read(request, upload)
            yield upload.body
        finally:
            self._memory.add(upload.client, -len(upload.body))

    async def discard_rest(self, request: web.Request) -> None:
        """Discard the rest of a refused body, so that a client still sending sees the reply.

        aiohttp does the same, but it would unpack gigabytes of a compressed body without a pause.
        """
        if request.content.is_eof() or hdrs.CONTENT_ENCODING not in request.headers:
            return
        left = self._max_body_bytes
        with suppress(TimeoutError, ConnectionError, web.RequestPayloadError, HttpProcessingError):
            async with asyncio.timeout(_STALL_SECONDS):
                while left > 0 and (chunk := await _next_chunk(request)):
                    left -= len(chunk)
        if not request.content.is_eof():
            request.protocol.force_close()

    async def _read(self, request: web.Request, upload: _Upload) -> None:
        self._unfinished.add(upload)
        try:
            async with upload.deadline:
                while (chunk := await _next_chunk(request)) and not upload.is_evicted:
                    self._append(upload, chunk)
        except TimeoutError:
            if not upload.is_evicted:
                message = f"The body did not arrive within {self._timeout:g} s."
                raise web.HTTPRequestTimeout(text=message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError(
                "The body does not match its Content- or Transfer-Encoding."
            ) from None
        finally:
            self._unfinished.discard(upload)
        if upload.is_evicted:
            raise _overloaded()

    def _append(self, upload: _Upload, chunk: bytes) -> None:
        self._check_size(size := len(upload.body) + len(chunk), upload.is_audio)
        final_size = max(size, upload.declared_size)
        needed = len(chunk) - (_SMALL_RESERVE if final_size <= _SMALL_BODY else 0)
        if not self._memory.has_room(upload.client, needed):
            for other in self._evictable(upload, final_size):
                self._evict(other)
                if self._memory.has_room(upload.client, needed):
                    break
            else:
                raise _overloaded()
        if size // _PROGRESS_BYTES > len(upload.body) // _PROGRESS_BYTES:
            upload.progressed_at = time.monotonic()
        upload.body += chunk
        self._memory.add(upload.client, len(chunk))

    def _evictable(self, upload: _Upload, final_size: int) -> list[_Upload]:
        """The uploads that `upload` may evict, largest first.

        A client never evicts the upload of a client that holds less memory than it does.
        """
        held = self._memory.held_by
        stalled_before = time.monotonic() - _STALL_SECONDS
        others = (
            other
            for other in self._unfinished
            if other.body and other is not upload and held(other.client) >= held(upload.client)
            if other.progressed_at < stalled_before or len(other.body) > final_size
        )
        return sorted(others, key=lambda other: -len(other.body))

    def _evict(self, upload: _Upload) -> None:
        self._memory.add(upload.client, -len(upload.body))
        upload.body.clear()
        upload.is_evicted = True
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)  # wakes the task that reads the upload

    def _check_size(self, size: int, is_audio: bool) -> None:
        if size > (limit := self._max_audio_bytes if is_audio else self._max_body_bytes):
            flag = "--max-audio-bytes" if is_audio else "--max-body-bytes"
            message = f"The body is over the limit of {limit:,} bytes ({flag})."
            raise web.HTTPRequestEntityTooLarge(limit, size, text=message)


async def _next_chunk(request: web.Request) -> bytes:
    """Read a decompressed chunk.

    After a large one, yield to the loop, since the next may be ready.
    """
    chunk = await request.content.readany()
    if len(chunk) >= _PROGRESS_BYTES:
        await asyncio.sleep(0)
    return chunk


def _overloaded() -> OverloadedError:
    return OverloadedError("Too many large requests. Try again in a moment.")
