"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Literal

from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import astuple

from aioinfer.api.chat import ChatRequest, prepare
from aioinfer.api.tools import Call
from aioinfer.app.assembly import Model
from aioinfer.engine.request import Delta, WeightVersionSpan
from aioinfer.http.completions.reply import Reply, send_reply
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.logprobs import ChatLogprobs, LogprobWriter
from aioinfer.text.events import by_kind


class OutputMessage(Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType | None = UNSET
    """A copy of `reasoning`, under the name that many clients still read."""
    tool_calls: list[Call] | UnsetType = UNSET
    refusal: UnsetType | None = UNSET


class ChatChoice(Struct):
    index: int
    message: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | None = None
    weight_versions: Sequence[WeightVersionSpan] | UnsetType = UNSET


class ChatChunkChoice(Struct, gc=False):
    index: int
    delta: OutputMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    weight_versions: Sequence[WeightVersionSpan] | UnsetType = UNSET


class _ChatFormat:
    """The `ReplyFormat` of chat completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: ChatRequest, prompt: list[int], prompt_text: str | None, model: Model
    ) -> None:
        self._body = body
        self._prompt = prompt
        self._prompt_text = prompt_text
        last = body.messages[-1]
        echoes = body.echo and last.role == "assistant"
        self._echo = last.to_message(model.config.omit_images).content if echoes else ""
        self._writer = LogprobWriter(model, body)
        self._num_tool_calls = [0] * (body.n or 1)

    def opening_choice(self, index: int) -> ChatChunkChoice:
        """The role gets a chunk of its own, or OpenAI's SDK counts the first logprobs twice."""
        return ChatChunkChoice(index, OutputMessage("assistant", self._echo), None, None, None)

    def chunk_choice(self, delta: Delta) -> ChatChunkChoice:
        body = self._body
        return ChatChunkChoice(
            delta.index,
            OutputMessage(UNSET, delta.text) if delta.events is None else self._message(delta),
            self._writer.chat(delta.tokens, delta.logprobs) if body.logprobs else None,
            "tool_calls" if delta.called else delta.finish_reason,
            delta.stop_reason,
            delta.tokens if body.return_token_ids else UNSET,
            delta.weight_versions if body.return_weight_versions and delta.finish_reason else UNSET,
        )

    def whole_choice(self, delta: Delta) -> ChatChoice:
        """Fields that a chunk omits are null here, since SDKs raise on a missing extra field."""
        choice = ChatChoice(*astuple(self.chunk_choice(delta)))
        choice.token_ids = delta.tokens if self._body.return_token_ids else None
        message = choice.message
        message.reasoning = message.reasoning_content = message.reasoning or None
        message.refusal = None
        message.role = "assistant"
        message.content = self._echo + (message.content or "")
        if message.tool_calls:
            message.content = message.content or None
            for call in message.tool_calls:
                call.index = UNSET
        return choice

    def _message(self, delta: Delta) -> OutputMessage:
        text, reasoning, pieces = by_kind(delta.parts, self._num_tool_calls[delta.index])
        if pieces:
            self._num_tool_calls[delta.index] = pieces[-1].index + 1
        shown = reasoning if reasoning and self._body.include_reasoning is not False else UNSET
        return OutputMessage(UNSET, text or UNSET, shown, shown, [*map(Call.of, pieces)] or UNSET)

    def add_prompt_fields(self, reply: Reply[Raw], first: Delta) -> None:
        reply.prompt_token_ids = self._prompt if self._body.return_token_ids else None
        reply.prompt_text = self._prompt_text
        reply.prompt_logprobs = None
        if (count := self._body.prompt_logprobs) is not None:
            reply.prompt_logprobs = self._writer.prompt(self._prompt, first.prompt_logprobs, count)


async def create(exchange: Exchange, model: Model, body: ChatRequest) -> web.StreamResponse:
    request = await prepare(model, body)
    prompt_text = None
    if body.return_prompt_text:
        [prompt_text] = await model.prompter.to_texts(request.prompts, skip_special_tokens=False)
    with model.engine.generate(request) as generation:
        reply_format = _ChatFormat(body, request.prompts[0], prompt_text, model)
        return await send_reply(exchange, body, generation, reply_format, model)
