"""POST /v1/chat/completions."""

from typing import Any, Literal

from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import astuple

from aioinfer.app import Model
from aioinfer.engine.request import Delta
from aioinfer.errors import RequestError
from aioinfer.http.conversation import Messages, to_conversation
from aioinfer.http.exchange import Exchange
from aioinfer.http.logprobs import ChatLogprobs, LogprobWriter
from aioinfer.http.options import Count, Options, Short, given
from aioinfer.http.reply import Reply, send_reply


class ChatRequest(Options, kw_only=True):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    chat_template: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Short | None = None
    documents: list[dict[str, str]] | None = None

    def __post_init__(self) -> None:
        self.max_tokens = given(self.max_completion_tokens, self.max_tokens)


class OutputMessage(Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str = ""


class ChatChoice(Struct):
    index: int
    message: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunkChoice(Struct, gc=False):
    index: int
    delta: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET


class _Dialect:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, prompt: list[int], echo: str, model: Model) -> None:
        self._body = body
        self._prompt = prompt
        self._echo = echo
        self._writer = LogprobWriter(model, body)

    def opening_choice(self, index: int) -> ChatChunkChoice:
        """Apart from the first token, whose logprobs OpenAI's SDK would otherwise count twice."""
        return ChatChunkChoice(index, OutputMessage("assistant", self._echo), None, None, None)

    def chunk_choice(self, delta: Delta) -> ChatChunkChoice:
        body = self._body
        return ChatChunkChoice(
            delta.index,
            OutputMessage(UNSET, delta.text),
            self._writer.chat(delta.tokens, delta.scores) if body.logprobs else None,
            delta.finish_reason,
            delta.stop_reason,
            delta.tokens if body.return_token_ids else UNSET,
        )

    def whole_choice(self, delta: Delta) -> ChatChoice:
        choice = ChatChoice(*astuple(self.chunk_choice(delta)))
        choice.message = OutputMessage("assistant", self._echo + delta.text)
        return choice

    def introduce(self, reply: Reply[Raw], first: Delta) -> None:
        if self._body.return_token_ids:
            reply.prompt_token_ids = self._prompt
        if (count := self._body.prompt_logprobs) is not None:
            reply.prompt_logprobs = self._writer.prompt(self._prompt, first.prompt_scores, count)


async def create(exchange: Exchange, model: Model, body: ChatRequest) -> web.StreamResponse:
    body.check(model, top_logprobs=body.top_logprobs)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    conversation = to_conversation(
        body.messages,
        body,
        model.config,
        reasoning_effort=body.reasoning_effort,
        documents=body.documents,
    )
    prompt = await model.prompter.from_conversation(
        conversation,
        bool(body.add_special_tokens),  # a template writes its own BOS
        body.truncation(model),
    )
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    request = body.to_request(model, [prompt], "messages", logprobs, body.prompt_logprobs)
    last = conversation.messages[-1]
    echo = last.content if body.echo and last.role == "assistant" else ""
    with model.engine.generate(request) as generation:
        dialect = _Dialect(body, prompt, echo, model)
        return await send_reply(exchange, body, generation, dialect, model)
