"""POST /v1/messages and /v1/messages/count_tokens."""

from aiohttp import web

from aioinfer.api.conversation import chat_request, count_tokens
from aioinfer.api.options import served_name
from aioinfer.app.assembly import Model
from aioinfer.engine.generation import Generation
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.sse import EventStream
from aioinfer.http.messages.builder import Builder
from aioinfer.http.messages.output import StopReason, TokenCount, describe, framed
from aioinfer.http.messages.request import MessagesPrompt, MessagesRequest


async def create(exchange: Exchange, model: Model, body: MessagesRequest) -> web.StreamResponse:
    name = served_name(model, body.model)
    conversation = body.conversation(model.config.omit_images)
    request = await chat_request(model, conversation, body.output_spec(), body.options())
    room = model.engine.limits.max_length - len(request.prompts[0])
    is_cut = (request.max_tokens or 0) > room
    length_reason: StopReason = "model_context_window_exceeded" if is_cut else "max_tokens"
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    with model.engine.generate(request) as generation:
        builder = Builder(f"msg_{exchange.id}", name, generation, shows_thinking, length_reason)
        try:
            if body.stream:
                return await _stream(exchange, model, generation, builder)
            [delta] = await generation.whole()
            builder.add(delta)
            return json_response(builder.message)
        finally:
            exchange.record_generation(generation)


async def _stream(
    exchange: Exchange, model: Model, generation: Generation, builder: Builder
) -> web.StreamResponse:
    async with EventStream(exchange.http, model.config.keep_alive) as stream:
        try:
            await generation.relay(lambda deltas: stream.pace(builder.add(deltas[0])))
        except ConnectionError:
            raise
        except Exception as error:
            exchange.record_error(error)
            stream.send(framed(describe(error, exchange.id)[1]))
        else:
            stream.send()
    return stream.response


async def count(exchange: Exchange, model: Model, body: MessagesPrompt) -> web.Response:
    served_name(model, body.model)
    conversation = body.conversation(model.config.omit_images)
    tokens = await count_tokens(model, conversation, body.output_spec())
    return json_response(TokenCount(tokens))
