"""Many chat streams at once, each followed at once by the next, at the least cost to the client.

It speaks only as much HTTP as aioinfer's streams need: a chunk costs two byte searches and a look
at the clock.
"""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic, process_time
from typing import cast
from urllib.parse import urlsplit

import msgspec
import numpy as np
from numpy.typing import NDArray

from aioinfer.capacity.client import ServerError

_END_OF_EVENT = b"\n\n\r\n"
_END_OF_REPLY = b"\r\n0\r\n\r\n"
_USAGE = re.compile(rb'"completion_tokens": ?(\d+)')
_PATIENCE = 120  # seconds for the streams to get going


@dataclass(frozen=True, slots=True)
class Chat:
    request: bytes
    tokens: int

    @classmethod
    def of(cls, prompt: str, tokens: int) -> "Chat":
        body = msgspec.json.encode(
            {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": tokens,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        )
        return cls(head % len(body) + body, tokens)


@dataclass(frozen=True, slots=True)
class Window:
    """The time that was measured, on `time.monotonic`."""

    began: float
    ended: float
    gaps: NDArray[np.float64]
    """Seconds between two reads of one reply that held text."""
    replies: int
    client_cpu_seconds: float


class _User(asyncio.Protocol):
    def __init__(self, chats: Iterator[Chat], failure: "asyncio.Future[str]") -> None:
        self._chats = chats
        self._failure = failure
        self.replies: list[list[float]] = []
        """The times at which each reply's chunks came."""
        self.is_accepted = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._ask()

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)
        if b'"delta"' in data:
            self._arrivals.append(monotonic())
        if not data.endswith(_END_OF_EVENT):
            self._inspect()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("The server closed a connection")

    def _ask(self) -> None:
        self._chat = next(self._chats)
        self._pieces: list[bytes] = []
        self._arrivals: list[float] = []
        self.replies.append(self._arrivals)
        self.transport.write(self._chat.request)

    def _inspect(self) -> None:
        tail = b"".join(self._pieces[-8:])
        if not self._pieces[0].startswith(b"HTTP/1.1 200"):
            self._fail(f"A request was refused: {tail[:600]!r}")
        elif tail.endswith(_END_OF_REPLY):
            if (usage := _USAGE.search(tail)) and int(usage[1]) == self._chat.tokens:
                self._ask()
            else:
                self._fail(f"A reply ended without its {self._chat.tokens} tokens: {tail[-300:]!r}")
        self.is_accepted = True

    def _fail(self, problem: str) -> None:
        if not self._failure.done():
            self._failure.set_result(problem)


async def chat(
    url: str, chats: Iterator[Chat], streams: int, running: int, settle: float, seconds: float
) -> Window:
    """Measure for `seconds`, from `settle` after `running` of the streams have had a token."""
    loop, address = asyncio.get_running_loop(), urlsplit(url)
    assert address.hostname and address.port
    failure: asyncio.Future[str] = loop.create_future()
    users: list[_User] = []

    async def carry_on(seconds: float) -> None:
        await asyncio.wait([failure], timeout=seconds)
        if failure.done():
            raise ServerError(failure.result())

    try:
        for _ in range(streams):
            user = _User(chats, failure)
            await loop.create_connection(lambda: user, address.hostname, address.port)  # noqa: B023
            users.append(user)
        deadline = monotonic() + _PATIENCE
        while not _are_going(users, running):
            if monotonic() > deadline:
                raise ServerError(f"{running} streams did not get going within {_PATIENCE} s")
            await carry_on(0.1)
        await carry_on(settle)
        began, cpu, asked = monotonic(), process_time(), _asked(users)
        await carry_on(seconds)
        ended, cpu = monotonic(), process_time() - cpu
    finally:
        for user in users:
            user.transport.abort()
    replies = [np.array(times) for user in users for times in user.replies]
    gaps = np.concatenate([np.diff(times)[times[1:] >= began] for times in replies])
    return Window(began, ended, gaps, _asked(users) - asked, cpu)


def _are_going(users: list[_User], running: int) -> bool:
    served = sum(bool(user.replies[0]) for user in users)
    return served >= running and all(user.is_accepted or user.replies[0] for user in users)


def _asked(users: list[_User]) -> int:
    return sum(len(user.replies) for user in users)
