"""Streams replies from any OpenAI-compatible server, and notes when each chunk arrives.

The client often shares cores with the server, so a chunk costs it one search and a look at the
clock. JSON is parsed only once a stream has ended.
"""

import re
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

import aiohttp
import msgspec

from aioinfer.errors import AioinferError

Route = Literal["completions", "chat/completions"]

# A keep-alive comment, the usage, and a chat's opening chunk with only the role hold no token.
_HOLDS_TOKEN = {
    "completions": re.compile(rb'"text"'),
    "chat/completions": re.compile(rb'"(?:content|reasoning|reasoning_content)":\s*"[^"]'),
}
_MAX_SHOWN_ERROR = 300


class ServerError(AioinferError):
    """The server did not do what was asked."""


class RefusedError(ServerError):
    """The server answered with an HTTP error."""

    def __init__(self, status: int, body: str) -> None:
        shown = "".join(c if c.isprintable() else " " for c in body[:_MAX_SHOWN_ERROR])
        super().__init__(f"HTTP {status}: {shown}")
        self.status = status


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    """The server's address, without the `/v1`."""
    model: str | None = None
    """None means the first model that the server lists."""
    api_key: str | None = field(default=None, repr=False)
    keep_alive: bool = True
    timeout: float = 600
    """Seconds for one whole request."""
    adapters: tuple[str, ...] = ()
    """Names that requests use in turn, in place of the model's."""


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class ListedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[ListedModel]


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


@dataclass(frozen=True, slots=True)
class Reply:
    arrivals: list[float]
    """Seconds from the request's start to each read that held a token."""
    usage: Usage
    content: str = ""
    """A chat's answer. A text completion's is not read."""

    @property
    def time_per_token(self) -> float | None:
        """The mean seconds between tokens, or None if the reply came in one piece."""
        if len(self.arrivals) < 2 or self.usage.completion_tokens < 2:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (self.usage.completion_tokens - 1)


class Client:
    """Create a client on a running loop. Every failed call raises `ServerError`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if target.api_key:
            headers["Authorization"] = f"Bearer {target.api_key}"
        connector = aiohttp.TCPConnector(limit=0, force_close=not target.keep_alive)
        self._session = aiohttp.ClientSession(connector=connector, headers=headers)

    async def aclose(self) -> None:
        await self._session.close()

    async def models(self) -> list[ListedModel]:
        url = f"{self._target.url}/v1/models"
        timeout = aiohttp.ClientTimeout(self._target.timeout)
        try:
            async with self._session.get(url, timeout=timeout) as response:
                await _check_status(response)
                return msgspec.json.decode(await response.read(), type=_Models).data
        except (ServerError, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise ServerError(f"{url} cannot be read: {_describe(error, timeout)}") from error

    async def first_model(self) -> ListedModel:
        if not (models := await self.models()):
            raise ServerError(
                f"{self._target.url}/v1/models lists no model. Name one with --model."
            )
        return models[0]

    async def stream(
        self, route: Route, body: bytes, began: float, within: float | None = None
    ) -> Reply:
        """`began` is the `perf_counter` time from which arrivals count."""
        url = f"{self._target.url}/v1/{route}"
        timeout = aiohttp.ClientTimeout(within or self._target.timeout)
        holds_token = _HOLDS_TOKEN[route].search
        arrivals: list[float] = []
        pieces: list[bytes] = []
        unfinished = b""
        try:
            async with self._session.post(url, data=body, timeout=timeout) as response:
                await _check_status(response)
                while piece := await response.content.readany():
                    pieces.append(piece)
                    lines, _, unfinished = (unfinished + piece).rpartition(b"\n")
                    if holds_token(lines):
                        arrivals.append(perf_counter() - began)
            usage, content = _read_events(b"".join(pieces), route == "chat/completions")
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise ServerError(_describe(error, timeout)) from error
        return Reply(arrivals, usage, content)


def _read_events(stream: bytes, with_content: bool) -> tuple[Usage, str]:
    """A chunk may hold any number of tokens, so only the server's usage can count them."""
    usage = None
    content: list[str] = []
    for line in stream.splitlines():
        is_wanted = with_content or b'"error"' in line or b'"completion_tokens"' in line
        if is_wanted and line.startswith((b"data: {", b"data:{")):
            chunk = msgspec.json.decode(line.removeprefix(b"data:"), type=_Chunk)
            if chunk.error:
                raise ServerError(f"the stream ended with an error: {chunk.error!r}")
            usage = chunk.usage or usage
            content += (choice.delta.content or "" for choice in chunk.choices or ())
    if usage is None:
        raise ServerError("the stream ended without its usage")
    return usage, "".join(content)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise RefusedError(response.status, await response.text(errors="replace"))


def _describe(error: Exception, timeout: aiohttp.ClientTimeout) -> str:
    if isinstance(error, TimeoutError):
        return f"no whole reply within {timeout.total:g} s"
    return str(error) if isinstance(error, ServerError) else f"{type(error).__name__}: {error}"
