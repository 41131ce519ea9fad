"""POST /tokenize and /detokenize."""

import asyncio
from typing import Any

from aiohttp import web
from msgspec import Struct

from aioinfer.app import Model
from aioinfer.engine.request import check_token_ids
from aioinfer.errors import RequestError
from aioinfer.http.core.conversation import Messages, to_conversation
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.options import Unsupported, given, served_name
from aioinfer.http.core.tools import Tools


class TokenizeRequest(Unsupported, kw_only=True):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    tools: Tools | None = None
    chat_template: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = None


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class Detokenized(Struct):
    prompt: str


async def tokenize(exchange: Exchange, model: Model, body: TokenizeRequest) -> web.Response:
    served_name(model, body.model)
    body.refuse_unsupported()
    if body.prompt is not None and body.messages is None:
        adds = given(body.add_special_tokens, True)
        tokens = await model.prompter.count_out(body.prompt, adds)
    elif body.messages is not None and body.prompt is None:
        conversation = to_conversation(body.messages, body)
        tokens = await model.prompter.count_out(conversation, bool(body.add_special_tokens))
    else:
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    reply = Tokenized(len(tokens), model.engine.limits.max_length, tokens)
    if body.return_token_strs:
        piece = model.tokenizer.backend.id_to_token
        reply.token_strs = await asyncio.to_thread(lambda: [piece(id) or "" for id in tokens])
    return json_response(reply)


async def detokenize(exchange: Exchange, model: Model, body: DetokenizeRequest) -> web.Response:
    served_name(model, body.model)
    check_token_ids(body.tokens, model.checkpoint.spec.vocab_size, "tokens")
    [text] = await model.prompter.to_texts([body.tokens], skip_special_tokens=False)
    return json_response(Detokenized(text))
