"""Sends a generation in OpenAI's envelope, whole or as a stream. An API supplies the choices."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import encode
from msgspec.structs import replace

from aioinfer.api.options import Options, StreamOptions
from aioinfer.app.assembly import Model
from aioinfer.engine import request
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta
from aioinfer.http.core.errors import describe
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.logprobs import PromptLogprobs
from aioinfer.http.core.sse import DONE, EventStream, data_event
from aioinfer.http.core.timings import PerRequestMetrics

C = TypeVar("C")

# More positions or alternatives take milliseconds to encode, so a thread does it.
_MAX_LOGPROBS_ON_LOOP = 128
_MAX_ALTERNATIVES_ON_LOOP = 4096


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
    service_tier: str | UnsetType = UNSET
    metrics: PerRequestMetrics | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET


class ReplyFormat(Protocol):
    """What differs between the replies of chat completions and of text completions."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole_choice(self, delta: Delta) -> Struct: ...

    def opening_choice(self, index: int) -> Struct | None:
        """Return the choice of a chunk to send before a choice's first token, if there is one."""

    def chunk_choice(self, delta: Delta) -> Struct: ...

    def add_prompt_fields(self, reply: Reply[Raw], first: Delta) -> None:
        """Add the fields that are sent only once: in a whole reply, or a stream's first chunk."""


async def send_reply(
    exchange: Exchange,
    options: Options,
    generation: Generation,
    reply_format: ReplyFormat,
    model: Model,
    envelope: Reply[Any] | None = None,
) -> web.StreamResponse:
    """`envelope` is a reply with no choices, for an API whose replies have further fields."""
    kind = reply_format.chunk_object if options.stream else reply_format.whole_object
    name = model.name_of(generation.request.adapter)
    reply: Reply[Raw] = envelope or Reply(
        f"{reply_format.id_prefix}-{exchange.id}", kind, int(time.time()), name, []
    )
    reply.service_tier = exchange.service_tier

    def final_reply() -> Reply[Raw]:
        """The reply with the fields that are known only once the generation has ended."""
        metrics = exchange.reply_metrics(generation, model.config.enable_per_request_metrics)
        return replace(reply, usage=Usage.of(generation.usage), metrics=metrics)

    try:
        if not options.stream:
            deltas = await generation.whole()
            return await _whole(final_reply(), deltas, reply_format)
        usage = options.stream_options or StreamOptions()
        if model.config.enable_force_include_usage:
            usage = StreamOptions(include_usage=True, continuous_usage_stats=True)
        async with EventStream(exchange.http, model.config.keep_alive) as events:
            try:
                await _Stream(reply, generation, reply_format, usage).send_to(events, final_reply)
            except ConnectionError:
                raise
            except Exception as error:
                exchange.record_error(error)
                events.send(data_event(describe(error)[1]) + DONE)
        return events.response
    finally:
        exchange.record_generation(generation)


async def _whole(reply: Reply[Raw], deltas: list[Delta], reply_format: ReplyFormat) -> web.Response:
    def write() -> bytes:
        reply_format.add_prompt_fields(reply, deltas[0])
        reply.choices = [Raw(encode(reply_format.whole_choice(delta))) for delta in deltas]
        return encode(reply)

    body = await asyncio.to_thread(write) if _is_heavy(deltas) else write()
    return web.Response(body=body, content_type="application/json")


class _Stream:
    """Encodes a generation's deltas as server-sent events."""

    def __init__(
        self,
        reply: Reply[Raw],
        generation: Generation,
        reply_format: ReplyFormat,
        options: StreamOptions,
    ) -> None:
        self._reply = reply
        self._generation = generation
        self._format = reply_format
        self._options = options
        self._omits_usage = not self._options.continuous_usage_stats
        self._has_sent_prompt_fields = False
        # Counted here, since the generation's usage includes deltas that have not been sent yet.
        self._sent_tokens = 0
        self._sent_reasoning_tokens: dict[int, int] = {}
        # Everything before and after the contents of `choices` is encoded once.
        before, opening, after = encode(reply).partition(b'"choices":[')
        self._head = b"data: " + before + opening
        self._tail = after + b"\n\n"

    async def send_to(self, events: EventStream, final_reply: Callable[[], Reply[Raw]]) -> None:
        sampling = self._generation.request.sampling
        has_logprobs = sampling.logprobs is not None or sampling.prompt_logprobs is not None

        async def send_from_thread(deltas: list[Delta]) -> None:
            events.send(await asyncio.to_thread(self._chunks, deltas))
            await events.drain()

        def send(deltas: list[Delta]) -> Awaitable[None] | None:
            if has_logprobs and _is_heavy(deltas):
                return send_from_thread(deltas)
            return events.pace(self._chunks(deltas))

        await self._generation.relay(send)
        last = final_reply()
        events.send((data_event(last) if self._options.include_usage else b"") + DONE)

    def _chunks(self, deltas: list[Delta]) -> bytes:
        reply_format = self._format
        # The common case: one choice's next tokens.
        if len(deltas) == 1 and self._omits_usage and not deltas[0].is_first:
            return b"%b%b%b" % (
                self._head,
                encode(reply_format.chunk_choice(deltas[0])),
                self._tail,
            )
        chunks = []
        for delta in deltas:
            if delta.is_first and (opening := reply_format.opening_choice(delta.index)):
                chunks.append(self._chunk(encode(opening), delta))
            if not self._omits_usage:
                self._sent_tokens += len(delta.tokens)
                self._sent_reasoning_tokens[delta.index] = delta.thought
            chunks.append(self._chunk(encode(reply_format.chunk_choice(delta)), delta))
        return b"".join(chunks)

    def _chunk(self, choice: bytes, delta: Delta) -> bytes:
        if self._has_sent_prompt_fields and self._omits_usage:
            return self._head + choice + self._tail
        chunk = replace(self._reply, choices=[Raw(choice)])
        if not self._omits_usage:
            used = replace(
                self._generation.usage,
                completion_tokens=self._sent_tokens,
                reasoning_tokens=sum(self._sent_reasoning_tokens.values()),
            )
            chunk.usage = Usage.of(used)
        if not self._has_sent_prompt_fields:
            self._format.add_prompt_fields(chunk, delta)
            self._has_sent_prompt_fields = True
        return data_event(chunk)


def _is_heavy(deltas: list[Delta]) -> bool:
    runs = [run for delta in deltas for run in (delta.logprobs, delta.prompt_logprobs) if run]
    return (
        sum(map(len, runs)) + len(deltas) > _MAX_LOGPROBS_ON_LOOP
        or sum(len(run) * len(run[0].top_tokens) for run in runs) > _MAX_ALTERNATIVES_ON_LOOP
    )
