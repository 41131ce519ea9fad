"""Reads a file's bytes from a request's URL. Hosts and folders must be allowed by a flag."""

import asyncio
import binascii
import io
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from yarl import URL

from aioinfer.checkpoint.files import expand
from aioinfer.config.model import ModelConfig
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.specs.media import Modality


class FetchLimits(NamedTuple):
    max_bytes: int
    seconds: int


LIMITS: dict[Modality, FetchLimits] = {
    "image": FetchLimits(32 << 20, 10),
    "video": FetchLimits(256 << 20, 30),
    "audio": FetchLimits(32 << 20, 10),
}
MAX_REDIRECTS = 5
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    """Reads `data:`, `file:`, `http:` and `https:` URLs."""

    def __init__(self, config: ModelConfig, threads: MediaThreads) -> None:
        self._threads = threads
        self._hosts = {host.lower() for host in config.allowed_media_domains}
        folder = config.allowed_local_media_path
        self._folder = Path(os.path.realpath(expand(folder))) if folder else None

    async def read(self, url: str, modality: Modality, reserve: Callable[[int], None]) -> bytes:
        """Read a URL.

        `reserve` is called with each piece's size, and may raise to stop the read.
        """
        limits = LIMITS[modality]
        match url[:6].partition(":")[0].lower():
            case "data":
                data = await self._threads.run(len(url), _from_data, url)
                _check_size(len(data), limits)
                reserve(len(data))
                return data
            case "file":
                return await self._from_file(url, limits, reserve)
            case "http" | "https":
                return await self._from_host(url, limits, reserve)
            case _:
                raise MediaError("must be a `data:`, `http:`, `https:` or `file:` URL")

    async def _from_file(
        self, url: str, limits: FetchLimits, reserve: Callable[[int], None]
    ) -> bytes:
        try:
            path, size = await asyncio.to_thread(self._find_file, url)
            _check_size(size, limits)
            reserve(size)
            return await asyncio.to_thread(_read_start, path, size)
        except OSError as error:
            raise MediaError(f"cannot be read ({error.strerror})") from None

    def _find_file(self, url: str) -> tuple[Path, int]:
        refusal = "is a file that is not under --allowed-local-media-path"
        try:
            path = Path(os.path.realpath(unquote(URL(url).raw_path)))
        except ValueError:
            raise MediaError(refusal) from None
        if self._folder is None or not path.is_relative_to(self._folder):
            raise MediaError(refusal)
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise MediaError("is not a regular file")
        return path, status.st_size

    async def _from_host(
        self, url: str, limits: FetchLimits, reserve: Callable[[int], None]
    ) -> bytes:
        try:
            async with asyncio.timeout(limits.seconds), aiohttp.ClientSession() as session:
                return await self._follow(session, URL(url), limits, reserve)
        except TimeoutError:
            raise MediaError(f"was not fetched within {limits.seconds} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise MediaError(f"cannot be fetched ({type(error).__name__})") from None

    async def _follow(
        self,
        session: aiohttp.ClientSession,
        url: URL,
        limits: FetchLimits,
        reserve: Callable[[int], None],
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
                _check_size(reply.content_length or 0, limits)
                data = io.BytesIO()  # hands its buffer over without a copy
                async for chunk in reply.content.iter_any():
                    _check_size(data.tell() + len(chunk), limits)
                    reserve(data.write(chunk))
                return data.getvalue()
        raise MediaError(f"is behind more than {MAX_REDIRECTS} redirects")


def _from_data(url: str) -> bytes:
    """Decode a `data:` URL. The media type is ignored, since clients often get it wrong."""
    head, _, body = url.partition(",")
    if head.lower().startswith("data:video/jpeg"):
        raise MediaError("is a list of JPEG frames. Send a video file, or the frames as images")
    data = unquote_to_bytes(body.encode(errors="replace"))
    if head.lower().endswith(";base64"):
        try:
            data = binascii.a2b_base64(data.translate(_URL_SAFE) + b"==")
        except binascii.Error:
            raise MediaError("is not valid base64") from None
    return data


def _read_start(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _check_size(size: int, limits: FetchLimits) -> None:
    if size > limits.max_bytes:
        raise MediaError(f"is larger than {limits.max_bytes >> 20} MiB")
