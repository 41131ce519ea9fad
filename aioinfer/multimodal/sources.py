"""Reads an image's bytes from a request's URL. Hosts and folders must be allowed by a flag."""

import asyncio
import binascii
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from yarl import URL

from aioinfer.checkpoint.files import expand
from aioinfer.config.model import ModelConfig
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads

B = TypeVar("B", bytes, bytearray)

MAX_BYTES = 32 << 20
FETCH_SECONDS = 10
MAX_REDIRECTS = 5
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    """Reads `data:`, `file:`, `http:` and `https:` URLs."""

    def __init__(self, config: ModelConfig, threads: MediaThreads) -> None:
        self._threads = threads
        self._hosts = {host.lower() for host in config.allowed_media_domains}
        folder = config.allowed_local_media_path
        self._folder = Path(os.path.realpath(expand(folder))) if folder else None

    async def read(self, url: str, reserve: Callable[[int], None]) -> bytes:
        """Read a URL.

        `reserve` is called with each piece's size, and may raise to stop the read.
        """
        match url[:6].partition(":")[0].lower():
            case "data":
                data = await self._threads.run(len(url), _from_data, url)
            case "file":
                data = await asyncio.to_thread(self._from_file, url)
            case "http" | "https":
                return await self._from_host(url, reserve)
            case _:
                raise MediaError("must be a `data:`, `http:`, `https:` or `file:` URL")
        reserve(len(data))
        return data

    def _from_file(self, url: str) -> bytes:
        refusal = "is a file that is not under --allowed-local-media-path"
        try:
            path = Path(os.path.realpath(unquote(URL(url).raw_path)))
            if self._folder is None or not path.is_relative_to(self._folder):
                raise MediaError(refusal)
            if not stat.S_ISREG(path.stat().st_mode):
                raise MediaError("is not a regular file")
            with path.open("rb") as file:
                return _bounded(file.read(MAX_BYTES + 1))
        except ValueError:
            raise MediaError(refusal) from None
        except OSError as error:
            raise MediaError(f"cannot be read ({error.strerror})") from None

    async def _from_host(self, url: str, reserve: Callable[[int], None]) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession() as session:
                return await self._follow(session, URL(url), reserve)
        except TimeoutError:
            raise MediaError(f"was not fetched within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise MediaError(f"cannot be fetched ({type(error).__name__})") from None

    async def _follow(
        self, session: aiohttp.ClientSession, url: URL, reserve: Callable[[int], None]
    ) -> bytes:
        """Follow redirects by hand, so that every host on the way is checked."""
        for _ in range(MAX_REDIRECTS + 1):
            if (url.host or "").lower() not in self._hosts:
                raise MediaError(
                    f"is on {(url.host or '')[:100]!r}, which is not in --allowed-media-domains. "
                    "Send it as a `data:` URL"
                )
            async with session.get(url, allow_redirects=False) as reply:
                if 300 <= reply.status < 400 and "Location" in reply.headers:
                    url = url.join(URL(reply.headers["Location"]))
                    continue
                if reply.status != 200:
                    raise MediaError(f"cannot be fetched (status {reply.status})")
                data = bytearray()
                async for chunk in reply.content.iter_any():
                    data += chunk
                    _bounded(data)
                    reserve(len(chunk))
                return bytes(data)
        raise MediaError(f"is behind more than {MAX_REDIRECTS} redirects")


def _from_data(url: str) -> bytes:
    """Decode a `data:` URL. The media type is ignored, since clients often get it wrong."""
    head, _, body = url.partition(",")
    data = unquote_to_bytes(body.encode(errors="replace"))
    if head.lower().endswith(";base64"):
        try:
            data = binascii.a2b_base64(data.translate(_URL_SAFE) + b"==")
        except binascii.Error:
            raise MediaError("is not valid base64") from None
    return _bounded(data)


def _bounded(data: B) -> B:
    if len(data) > MAX_BYTES:
        raise MediaError(f"is larger than {MAX_BYTES >> 20} MiB")
    return data
