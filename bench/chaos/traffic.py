"""Clients for `bench.chaos`, well and badly behaved, and how each of their requests ended."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import orjson

from bench.chaos.models import ADAPTERS, BASE
from bench.chaos.questions import Answer, Question

_CLIENTS = 8
_CHANGING = "changing"  # the name under which adapters come and go
_BAD_BODIES = (
    b'{"prompt": "a", "max_tok',
    b'{"prompt": "\xff\xfe"}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": 18446744073709551616}',
    b'{"prompt": "a", "min_tokens": 5000}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b"[" * 5000,
)

Ending = Literal["right", "wrong", "503", "error event", "left", "cut", "not accepted", "hung"]
Judge = Callable[[int, bytes], bool]


@dataclass(frozen=True)
class Outcome:
    kind: str
    ending: Ending
    words: str
    at: float


class Traffic:
    def __init__(self, url: str, questions: Sequence[Question], seed: int, patience: float) -> None:
        self.outcomes: list[Outcome] = []
        self._url = url
        self._questions = questions
        self._draw = random.Random(seed)
        self._patience = patience
        self._flowing = False

    @property
    def answered(self) -> int:
        return sum(each.ending == "right" and each.kind != "bad body" for each in self.outcomes)

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        """Leaving the block waits for the running requests, unless something was raised."""
        self._flowing = True
        async with aiohttp.ClientSession(
            self._url,
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._patience),
        ) as self._session:
            clients = asyncio.gather(
                self._change_adapters(random.Random(self._draw.random())),
                *(self._client(random.Random(self._draw.random())) for _ in range(_CLIENTS)),
            )
            try:
                yield
                self._flowing = False
                await clients
            finally:
                clients.cancel()
                with suppress(asyncio.CancelledError):
                    await clients

    async def _client(self, draw: random.Random) -> None:
        while self._flowing:
            if draw.random() < 0.1:
                body = draw.choice(_BAD_BODIES)
                await self._send("bad body", "/v1/completions", body, _has_status(400))
            else:
                name = draw.choice([BASE, BASE, *ADAPTERS, _CHANGING])
                is_changing = name == _CHANGING
                await self._ask(draw, name, ADAPTERS if is_changing else [name], is_changing)

    async def _change_adapters(self, draw: random.Random) -> None:
        """Only this client knows which weights the name stands for, so only it can insist."""
        name = {"lora_name": _CHANGING}
        while self._flowing:
            weights = draw.choice(ADAPTERS)
            load = orjson.dumps(name | {"lora_path": weights, "load_inplace": True})
            if await self._send("load", "/v1/load_lora_adapter", load, _has_status(200)):
                await self._ask(draw, _CHANGING, [weights])
                if draw.random() < 0.5:
                    unload = orjson.dumps(name)
                    await self._send("unload", "/v1/unload_lora_adapter", unload, _has_status(200))

    async def _ask(
        self, draw: random.Random, name: str, weights: Sequence[str], may_be_absent: bool = False
    ) -> None:
        question = draw.choice(self._questions)
        streams = question.kind not in ("embedding", "not finite") and draw.random() < 0.6
        body = question.body | {"model": name} | ({"stream": True} if streams else {})

        def judge(status: int, reply: bytes) -> bool:
            if status != question.status:
                return status == 404 and may_be_absent  # the adapter is unloaded just now
            answer = Answer()
            for event in _events(reply):
                answer.add(event)
            return any(answer.matches(question.answers[each]) for each in weights)

        leaves = draw.uniform(0, 0.3) if draw.random() < 0.15 else None
        dawdles = draw.random() < 0.15
        await self._send(question.kind, question.route, orjson.dumps(body), judge, leaves, dawdles)

    async def _send(
        self,
        kind: str,
        route: str,
        body: bytes,
        judge: Judge,
        leaves: float | None = None,
        dawdles: bool = False,
    ) -> bool:
        """A request is accepted once the server has said `100 Continue`. Before that it may be
        in the kernel's queue, where no server that is ending can answer it."""
        accepted, words = False, ""

        async def upload() -> AsyncIterator[bytes]:
            nonlocal accepted
            accepted = True
            yield body

        ending: Ending
        try:
            async with (
                asyncio.timeout(leaves) as whim,
                self._session.post(route, data=upload(), expect100=True) as response,
            ):
                reply = b""
                while piece := await response.content.read(512 if dawdles else -1):
                    reply += piece
                    await asyncio.sleep(0.03 * dawdles)
            ending, words = _read(response.status, reply, judge)
        except TimeoutError:
            ending = "left" if whim.expired() else "hung"
        except aiohttp.ClientError as error:
            ending, words = "cut" if accepted else "not accepted", repr(error)
        if ending == "wrong":
            words = f"{body[:300]!r} got {words}"
        self.outcomes.append(Outcome(kind, ending, words, time.monotonic()))
        if ending in ("503", "cut", "not accepted"):
            await asyncio.sleep(random.uniform(0, 2))  # or the retries would starve a start
        return ending == "right"


def _has_status(wanted: int) -> Judge:
    return lambda status, _: status == wanted


def _read(status: int, reply: bytes, judge: Judge) -> tuple[Ending, str]:
    with suppress(ValueError, LookupError):
        if status == 503 or (status == 200 and b'data: {"error"' in reply):
            message = _events(reply)[-1]["error"]["message"]
            return "503" if status == 503 else "error event", message
        if judge(status, reply):
            return "right", ""
    return "wrong", f"{status} {reply[-600:]!r}"


def _events(reply: bytes) -> list[dict[str, Any]]:
    if not reply.startswith((b"data: ", b":")):
        return [orjson.loads(reply)]
    lines = (line for line in reply.split(b"\n") if line and not line.startswith(b":"))
    *events, last = (line.removeprefix(b"data: ") for line in lines)
    if last != b"[DONE]":
        raise ValueError("the stream has no end")
    return [orjson.loads(event) for event in events]
