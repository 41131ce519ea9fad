"""POST /v1/completions."""

from typing import Any

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from aioinfer.app import Model
from aioinfer.engine.request import Delta, Request
from aioinfer.errors import RequestError
from aioinfer.http.body import read_body
from aioinfer.http.options import Options, TokenCount, given, served_name
from aioinfer.http.reply import Reply, send_reply

Prompt = str | list[str | int | list[int]]


class CompletionRequest(Options, kw_only=True):
    prompt: Prompt
    max_tokens: TokenCount | None = 16


class Choice(Struct, gc=False):
    index: int
    text: str
    logprobs: None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class _Dialect:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, request: Request) -> None:
        self._body = body
        self._request = request

    def chunk_choice(self, delta: Delta) -> Choice:
        choice = Choice(delta.index, delta.text, None, delta.finish_reason, delta.stop_reason)
        if self._body.return_token_ids:
            choice.token_ids = delta.tokens
            if delta.is_first:
                choice.prompt_token_ids = self._request.prompts[delta.index // self._request.n]
        return choice

    whole_choice = chunk_choice

    def introduce(self, reply: Reply[Struct]) -> None:
        pass


async def create(http: web.Request, model: Model) -> web.StreamResponse:
    body = await read_body(http, CompletionRequest)
    name = served_name(model, body.model)
    request = body.to_request(model, await _prompts(body, model), max_tokens=body.max_tokens)
    with model.engine.generate(request) as generation:
        return await send_reply(http, body, generation, _Dialect(body, request), name)


async def _prompts(body: CompletionRequest, model: Model) -> list[list[int]]:
    """Token ids are taken as they are: no BOS is added to them."""
    items: list[Any] = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    kinds = set(map(type, items))
    if kinds == {str}:
        return await model.prompter.from_texts(items, given(body.add_special_tokens, True))
    if kinds == {int}:
        return [items]
    if kinds == {list}:
        return items
    raise RequestError(
        "`prompt` must be a string, or a list of strings, of token ids, or of lists of token ids.",
        "prompt",
    )
