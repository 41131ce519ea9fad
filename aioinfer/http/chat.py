"""POST /v1/chat/completions."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from aioinfer.app import Model
from aioinfer.engine.request import Delta
from aioinfer.errors import RequestError
from aioinfer.http.body import read_body
from aioinfer.http.options import Options, TokenCount, given, served_name
from aioinfer.http.reply import Reply, send_reply
from aioinfer.text.chat import Conversation, Message

MAX_MESSAGES = 8192


class ContentPart(Struct):
    type: str
    text: str | None = None


class InputMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None

    def to_message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        if not isinstance(self.content, list):
            return Message(role, self.content or "", self.name)
        for part in self.content:
            if part.type != "text":
                raise RequestError(
                    f"`messages` has a part of type {part.type[:40]!r}. Only text is supported.",
                    "messages",
                )
        return Message(role, "\n".join(part.text or "" for part in self.content), self.name)


class ChatRequest(Options, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: TokenCount | None = None


class OutputMessage(Struct, gc=False):
    role: Literal["assistant"] | UnsetType
    content: str


class WholeChoice(Struct):
    index: int
    message: OutputMessage
    logprobs: None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType


class ChunkChoice(Struct, gc=False):
    index: int
    delta: OutputMessage
    logprobs: None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType


class _Dialect:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, prompt: list[int]) -> None:
        self._body = body
        self._prompt = prompt

    def chunk_choice(self, delta: Delta) -> ChunkChoice:
        return ChunkChoice(
            delta.index,
            OutputMessage("assistant" if delta.is_first else UNSET, delta.text),
            None,
            delta.finish_reason,
            delta.stop_reason,
            delta.tokens if self._body.return_token_ids else UNSET,
        )

    def whole_choice(self, delta: Delta) -> WholeChoice:
        return WholeChoice(*astuple(self.chunk_choice(delta)))

    def introduce(self, reply: Reply[Struct]) -> None:
        if self._body.return_token_ids:
            reply.prompt_token_ids = self._prompt


async def create(http: web.Request, model: Model) -> web.StreamResponse:
    body = await read_body(http, ChatRequest)
    name = served_name(model, body.model)
    conversation = Conversation(messages=[message.to_message() for message in body.messages])
    # A template writes its own BOS.
    prompt = await model.prompter.from_conversation(conversation, bool(body.add_special_tokens))
    max_tokens = given(body.max_completion_tokens, body.max_tokens)
    request = body.to_request(model, [prompt], max_tokens=max_tokens, prompt_field="messages")
    with model.engine.generate(request) as generation:
        return await send_reply(http, body, generation, _Dialect(body, prompt), name)
