"""POST /tokenize and /detokenize, and GET /tokenizer_info."""

import asyncio
from typing import Any

from aiohttp import web
from msgspec import Struct, to_builtins

from aioinfer.api.chat_messages import Messages, to_conversation
from aioinfer.api.conversation import effort_variables
from aioinfer.api.options import or_default, served_name
from aioinfer.api.scheduling import ShortStr
from aioinfer.api.tools import Tools
from aioinfer.api.unsupported import Refused
from aioinfer.app.assembly import Model
from aioinfer.engine.request import check_token_ids
from aioinfer.errors import RequestError
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.loader.media_settings import MediaSettings

_NOT_SETTINGS = ("token", "vocab", "merges")  # the Hub's credential, and two huge tables


class TokenizeRequest(Struct, kw_only=True):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    tools: Tools | None = None
    reasoning_effort: ShortStr | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: Refused = None
    media_io_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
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
    if body.prompt is not None and body.messages is None:
        add_special_tokens = or_default(body.add_special_tokens, True)
        tokens = await model.prompter.encode_for_counting(body.prompt, add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        variables = effort_variables(body.reasoning_effort)
        conversation = to_conversation(
            body.messages,
            body,
            omit_files=model.config.omit_images,
            documents=body.documents,
            **variables,
        )
        tokens = await model.chats.encode_for_counting(
            conversation,
            bool(body.add_special_tokens),
            MediaSettings(body.mm_processor_kwargs, body.media_io_kwargs),
        )
    else:
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    reply = Tokenized(len(tokens), model.engine.limits.max_length, tokens)
    if body.return_token_strs:
        id_to_token = model.tokenizer.backend.id_to_token
        reply.token_strs = await asyncio.to_thread(lambda: [id_to_token(id) or "" for id in tokens])
    return json_response(reply)


async def detokenize(exchange: Exchange, model: Model, body: DetokenizeRequest) -> web.Response:
    served_name(model, body.model)
    check_token_ids(body.tokens, model.checkpoint.spec.vocab_size, "tokens")
    [text] = await model.prompter.to_texts([body.tokens], skip_special_tokens=False)
    return json_response(Detokenized(text))


async def tokenizer_info(exchange: Exchange, model: Model) -> web.Response:
    """Return tokenizer_config.json as transformers read it, with the chat template in use."""
    pretrained = model.tokenizer.pretrained
    settings = {
        name: value
        for name, value in pretrained.init_kwargs.items()
        if not name.endswith(("_file", "_path", "_dir")) and name not in _NOT_SETTINGS
    }
    settings |= {
        "tokenizer_class": type(pretrained).__name__,
        "chat_template": pretrained.chat_template,
    }
    return json_response(to_builtins(settings, enc_hook=str))  # an AddedToken becomes its text
