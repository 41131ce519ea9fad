"""Sends a generation in OpenAI's envelope, whole or as a stream. An API supplies the choices."""

import asyncio
import secrets
import time
from typing import Generic, Protocol, TypeVar

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType
from msgspec.json import encode

from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta
from aioinfer.http.errors import describe, json_response
from aioinfer.http.events import EventStream
from aioinfer.http.options import Options, StreamOptions

C = TypeVar("C")

_LAG_PAUSE = 0.05  # seconds in which tokens pile up for a client that lags, to share a chunk


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails

    @classmethod
    def of(cls, generation: Generation) -> "Usage":
        used = generation.usage
        total = used.prompt_tokens + used.completion_tokens
        return cls(
            used.prompt_tokens, used.completion_tokens, total, PromptDetails(used.cached_tokens)
        )


class Reply(Struct, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: Usage | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Dialect(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole_choice(self, delta: Delta) -> Struct: ...

    def chunk_choice(self, delta: Delta) -> Struct: ...

    def introduce(self, reply: Reply[Struct]) -> None:
        """Add what is said once: in a whole reply, or in a stream's first chunk."""


async def send_reply(
    http: web.Request, options: Options, generation: Generation, dialect: Dialect, model: str
) -> web.StreamResponse:
    kind = dialect.chunk_object if options.stream else dialect.whole_object
    id = f"{dialect.id_prefix}-{secrets.token_hex(12)}"
    reply: Reply[Struct] = Reply(id, kind, int(time.time()), model, [])
    if not options.stream:
        reply.choices = [dialect.whole_choice(delta) for delta in await generation.whole()]
        reply.usage = Usage.of(generation)
        dialect.introduce(reply)
        return json_response(reply)

    events = EventStream(http)
    await events.open()
    try:
        await _stream(events, reply, generation, dialect, options.stream_options or StreamOptions())
    except ConnectionError:
        raise
    except Exception as error:
        events.send(b"data: %b\n\ndata: [DONE]\n\n" % encode(describe(error)[1]))
    return events.response


async def _stream(
    events: EventStream,
    reply: Reply[Struct],
    generation: Generation,
    dialect: Dialect,
    options: StreamOptions,
) -> None:
    dialect.introduce(reply)
    async for deltas in generation:
        chunks = b""
        for delta in deltas:
            reply.choices = [dialect.chunk_choice(delta)]
            chunks += b"data: %b\n\n" % encode(reply)
            reply.prompt_token_ids = UNSET
        if not events.send(chunks):
            await asyncio.sleep(_LAG_PAUSE)
    reply.choices, reply.usage = [], Usage.of(generation)
    usage = b"data: %b\n\n" % encode(reply) if options.include_usage else b""
    events.send(usage + b"data: [DONE]\n\n")
