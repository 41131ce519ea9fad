"""The routes under /v1/responses."""

import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec.json import decode, encode

from aioinfer.api.conversation import chat_request, count_tokens
from aioinfer.api.options import or_default
from aioinfer.app.assembly import Model
from aioinfer.config.server import Config
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta, Request
from aioinfer.errors import RequestError
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.logprobs import LogprobWriter
from aioinfer.http.core.sse import EventStream
from aioinfer.http.responses.builder import Builder
from aioinfer.http.responses.input_items import page_of
from aioinfer.http.responses.items import MAX_ITEMS, ResponseInputItem
from aioinfer.http.responses.output import (
    Response,
    ResponseDeleted,
    ResponseInputTokens,
    ResponseReasoningSettings,
    ResponseTextSettings,
)
from aioinfer.http.responses.request import ResponseRequest
from aioinfer.http.responses.store import Store, Stored, Turn, new_response_id


async def create(
    store: Store, exchange: Exchange, model: Model, body: ResponseRequest
) -> web.StreamResponse:
    body.check(model)
    input_turn = _turn(store, body, model.config)
    conversation, spec, toolset = body.translate(_items(input_turn))
    request = await chat_request(model, conversation, spec, body, "input", body.logprobs())
    response = _response(model, body, request)
    response.service_tier = exchange.service_tier
    builder = Builder(response, body, toolset, LogprobWriter(model, body))

    def finish() -> None:
        is_timed = model.config.enable_per_request_metrics
        response.metrics = exchange.reply_metrics(generation, is_timed)
        builder.finish(generation.usage)
        if response.store:
            # The output is kept in the form of input items, which drops its logprobs.
            items = decode(encode(response.output), type=list[ResponseInputItem])
            turn = Turn(input_turn.previous, [*input_turn.items, *map(encode, items)])
            store.add(response.id, Stored(encode(response), turn, len(response.output)))

    with model.engine.generate(request) as generation:
        try:
            if body.stream:
                return await _stream(exchange, model, generation, builder, finish)
            await generation.relay(builder.add)
            finish()
            return json_response(response)
        finally:
            exchange.record_generation(generation)


async def _stream(
    exchange: Exchange,
    model: Model,
    generation: Generation,
    builder: Builder,
    finish: Callable[[], None],
) -> web.StreamResponse:
    def send(deltas: list[Delta]) -> Awaitable[None] | None:
        builder.add(deltas)
        return events.pace(builder.take_events())

    async with EventStream(exchange.http, model.config.keep_alive) as events:
        events.send(builder.take_events())
        try:
            await generation.relay(send)
        except ConnectionError:
            raise
        except Exception as error:
            exchange.record_error(error)
            builder.fail(error, generation.usage)
        else:
            finish()
        events.send(builder.take_events())
    return events.response


async def count(
    store: Store, exchange: Exchange, model: Model, body: ResponseRequest
) -> web.Response:
    body.check(model)
    conversation, spec, _ = body.translate(_items(_turn(store, body, model.config)))
    tokens = await count_tokens(model, conversation, spec, body.media_settings)
    return json_response(ResponseInputTokens(tokens))


def _turn(store: Store, body: ResponseRequest, config: Config) -> Turn:
    """Resolve a request's references to stored items, and return the turn that it adds.

    The whole conversation has the same limits as if it had been sent in one body.
    """
    id = body.previous_response_id
    previous = store.get(id, "previous_response_id").turn if id else None
    items = [
        store.item(item.id or "")
        if item.type == "item_reference"
        else encode(item.readable(config.omit_images))
        for item in body.items()
    ]
    turn = Turn(previous, items)
    max_bytes = config.max_body_bytes
    if turn.chain_items > MAX_ITEMS or turn.chain_bytes > max_bytes:
        raise RequestError(
            f"The conversation has {turn.chain_items:,} items in {turn.chain_bytes:,} bytes, and "
            f"the limits are {MAX_ITEMS:,} and {max_bytes:,} (--max-body-bytes). Start a new one.",
            "input",
        )
    return turn


def _items(turn: Turn) -> list[ResponseInputItem]:
    return decode(b"[%b]" % b",".join(turn.chain()), type=list[ResponseInputItem])


def _response(model: Model, body: ResponseRequest, request: Request) -> Response:
    return Response(
        id=new_response_id(),
        created_at=int(time.time()),
        model=model.name_of(request.adapter),
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        store=or_default(body.store, True) and model.config.responses_store_bytes > 0,
        metadata=body.metadata or {},
        max_output_tokens=body.max_tokens,
        temperature=request.sampling.temperature,
        top_p=request.sampling.top_p,
        top_logprobs=body.top_logprobs or 0,
        tools=[tool for tool in body.tools or () if not tool.is_hosted],
        tool_choice=body.tool_choice or "auto",
        parallel_tool_calls=or_default(body.parallel_tool_calls, True),
        text=body.text or ResponseTextSettings(),
        reasoning=body.reasoning or ResponseReasoningSettings(),
    )


async def retrieve(store: Store, exchange: Exchange) -> web.Response:
    if exchange.http.query.get("stream", "").lower() in ("true", "1"):
        message = "A stored response cannot be streamed again. Leave `stream` out."
        raise RequestError(message, "stream", "unsupported_parameter")
    stored = store.get(exchange.http.match_info["id"])
    return web.Response(body=stored.body, content_type="application/json")


async def list_input_items(store: Store, exchange: Exchange) -> web.Response:
    stored = store.get(id := exchange.http.match_info["id"])
    return json_response(
        page_of(stored.turn.chain()[: -stored.num_outputs], id, exchange.http.query)
    )


async def delete(store: Store, exchange: Exchange) -> web.Response:
    store.delete(id := exchange.http.match_info["id"])
    return json_response(ResponseDeleted(id))
