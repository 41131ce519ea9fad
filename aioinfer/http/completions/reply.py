"""Sends a generation in OpenAI's envelope, whole or as a stream. An API supplies the choices."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Generic, Protocol, TypeVar

from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import encode
from msgspec.structs import replace

from aioinfer.app.assembly import Model
from aioinfer.engine import request
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta
from aioinfer.http.core.errors import describe
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.logprobs import PromptLogprobs
from aioinfer.http.core.options import Options, StreamOptions
from aioinfer.http.core.sse import EventStream

C = TypeVar("C")

_MANY_SCORES = 128  # take milliseconds to write out, so that is done off the loop
_DONE = b"data: [DONE]\n\n"


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails

    @classmethod
    def of(cls, used: request.Usage) -> "Usage":
        total = used.prompt_tokens + used.completion_tokens
        return cls(
            used.prompt_tokens,
            used.completion_tokens,
            total,
            PromptDetails(used.cached_tokens),
            CompletionDetails(used.reasoning_tokens),
        )


class Reply(Struct, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: Usage | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


class Dialect(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole_choice(self, delta: Delta) -> Struct: ...

    def opening_choice(self, index: int) -> Struct | None:
        """For a chunk that goes just ahead of a choice's first token."""

    def chunk_choice(self, delta: Delta) -> Struct: ...

    def introduce(self, reply: Reply[Raw], first: Delta) -> None:
        """Add what is said once: in a whole reply, or in a stream's first chunk."""


async def send_reply(
    exchange: Exchange, options: Options, generation: Generation, dialect: Dialect, model: Model
) -> web.StreamResponse:
    kind = dialect.chunk_object if options.stream else dialect.whole_object
    name = model.name_of(generation.request.adapter)
    reply: Reply[Raw] = Reply(
        f"{dialect.id_prefix}-{exchange.id}", kind, int(time.time()), name, []
    )
    try:
        if not options.stream:
            return await _whole(reply, generation, dialect)
        usage = options.stream_options or StreamOptions()
        if model.config.enable_force_include_usage:
            usage = StreamOptions(include_usage=True, continuous_usage_stats=True)
        async with EventStream(exchange.http, model.config.keep_alive) as events:
            try:
                await _Stream(reply, generation, dialect, usage).send_to(events)
            except ConnectionError:
                raise
            except Exception as error:
                exchange.refused(error)
                events.send(b"data: %b\n\n%b" % (encode(describe(error)[1]), _DONE))
        return events.response
    finally:
        exchange.served(generation)


async def _whole(reply: Reply[Raw], generation: Generation, dialect: Dialect) -> web.Response:
    deltas = await generation.whole()
    reply.usage = Usage.of(generation.usage)

    def write() -> bytes:
        dialect.introduce(reply, deltas[0])
        reply.choices = [Raw(encode(dialect.whole_choice(delta))) for delta in deltas]
        return encode(reply)

    body = await asyncio.to_thread(write) if _is_heavy(deltas) else write()
    return web.Response(body=body, content_type="application/json")


class _Stream:
    def __init__(
        self, reply: Reply[Raw], generation: Generation, dialect: Dialect, options: StreamOptions
    ) -> None:
        self._reply = reply
        self._generation = generation
        self._dialect = dialect
        self._options = options
        self._is_bare = not self._options.continuous_usage_stats
        self._introduced = False
        # The generation's own counts include deltas whose chunks are yet to be made.
        self._sent_tokens = 0
        self._sent_thoughts: dict[int, int] = {}
        empty = encode(reply)
        self._head, self._tail = b"data: " + empty[:-2], empty[-2:] + b"\n\n"  # around `choices`

    async def send_to(self, events: EventStream) -> None:
        sampling = self._generation.request.sampling
        is_scored = sampling.logprobs is not None or sampling.prompt_logprobs is not None

        async def send_slowly(deltas: list[Delta]) -> None:
            if pause := events.pace(await asyncio.to_thread(self._chunks, deltas)):
                await pause

        def send(deltas: list[Delta]) -> Awaitable[None] | None:
            if is_scored and _is_heavy(deltas):
                return send_slowly(deltas)
            return events.pace(self._chunks(deltas))

        await self._generation.relay(send)
        last = replace(self._reply, usage=Usage.of(self._generation.usage))
        events.send(
            (b"data: %b\n\n" % encode(last) if self._options.include_usage else b"") + _DONE
        )

    def _chunks(self, deltas: list[Delta]) -> bytes:
        dialect, chunks = self._dialect, []
        if len(deltas) == 1 and self._is_bare and not deltas[0].is_first:  # nearly always
            return b"%b%b%b" % (self._head, encode(dialect.chunk_choice(deltas[0])), self._tail)
        for delta in deltas:
            if delta.is_first and (opening := dialect.opening_choice(delta.index)):
                chunks.append(self._chunk(encode(opening), delta))
            if not self._is_bare:
                self._sent_tokens += len(delta.tokens)
                self._sent_thoughts[delta.index] = delta.thought
            chunks.append(self._chunk(encode(dialect.chunk_choice(delta)), delta))
        return b"".join(chunks)

    def _chunk(self, choice: bytes, delta: Delta) -> bytes:
        if self._introduced and self._is_bare:
            return self._head + choice + self._tail
        chunk = replace(self._reply, choices=[Raw(choice)])
        if not self._is_bare:
            used = replace(
                self._generation.usage,
                completion_tokens=self._sent_tokens,
                reasoning_tokens=sum(self._sent_thoughts.values()),
            )
            chunk.usage = Usage.of(used)
        if not self._introduced:
            self._dialect.introduce(chunk, delta)
            self._introduced = True
        return b"data: %b\n\n" % encode(chunk)


def _is_heavy(deltas: list[Delta]) -> bool:
    scores = sum(len(delta.logprobs) + len(delta.prompt_logprobs) for delta in deltas)
    return scores + len(deltas) > _MANY_SCORES
