"""POST /v1/messages and /v1/messages/count_tokens."""

from aiohttp import web
from msgspec.structs import replace

from aioinfer.app import Model
from aioinfer.engine.generation import Generation
from aioinfer.http.core.conversation import as_shown, chat_request
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.options import served_name
from aioinfer.http.core.sse import EventStream
from aioinfer.http.messages.builder import Builder
from aioinfer.http.messages.output import StopReason, TokenCount, describe, framed
from aioinfer.http.messages.request import MessagesPrompt, MessagesRequest


async def create(exchange: Exchange, model: Model, body: MessagesRequest) -> web.StreamResponse:
    name, conversation = served_name(model, body.model), body.conversation()
    output_spec = body.output_spec(conversation.tools)
    request = await chat_request(model, conversation, output_spec, body.options())
    at_length: StopReason = "max_tokens"
    room = model.engine.limits.max_length - len(request.prompts[0])
    if (request.max_tokens or 0) > room:  # agents ask for what their usual model could write
        request = replace(request, max_tokens=max(room, 1))  # a prompt that leaves none is refused
        at_length = "model_context_window_exceeded"
    shows_thoughts = not (body.thinking and body.thinking.display == "omitted")
    with model.engine.generate(request) as generation:
        builder = Builder(f"msg_{exchange.id}", name, generation, shows_thoughts, at_length)
        try:
            if body.stream:
                return await _stream(exchange, generation, builder)
            [delta] = await generation.whole()
            builder.add(delta)
            return json_response(builder.message)
        finally:
            exchange.usage = generation.usage


async def _stream(
    exchange: Exchange, generation: Generation, builder: Builder
) -> web.StreamResponse:
    stream = EventStream(exchange.http)
    await stream.open()
    try:
        await generation.relay(lambda deltas: stream.pace(builder.add(deltas[0])))
    except ConnectionError:
        raise
    except Exception as error:
        stream.send(framed(describe(error, exchange.id)[1]))
    else:
        stream.send()
    return stream.response


async def count_tokens(exchange: Exchange, model: Model, body: MessagesPrompt) -> web.Response:
    """Also of a prompt that is too long for the model, which is when a client most needs to ask."""
    served_name(model, body.model)
    conversation = body.conversation()
    conversation = as_shown(model, conversation, body.output_spec(conversation.tools))
    tokens = await model.prompter.count_out(conversation, add_special_tokens=False)
    return json_response(TokenCount(len(tokens)))
