"""The structs of Anthropic's replies, stream events and errors."""

from typing import Literal

from msgspec import Raw, Struct
from msgspec.json import encode

from aioinfer.engine.request import Usage
from aioinfer.errors import ContextLengthError
from aioinfer.http.core import errors

PATH = "/v1/messages"
"""Errors at this path, or below it, have Anthropic's format."""

StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class TextBlock(Struct, tag="text"):
    text: str = ""


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Raw


Block = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int
    """The prompt's tokens, less those read from the prefix cache."""
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0

    @classmethod
    def of(cls, used: Usage) -> "MessageUsage":
        return cls(
            used.prompt_tokens - used.cached_tokens,
            used.cached_tokens,
            used.completion_tokens,
            ThinkingTokens(used.reasoning_tokens),
        )


class MessageReply(Struct, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Block]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int


class TextPiece(Struct, tag="text_delta"):
    text: str = ""


class ThinkingPiece(Struct, tag="thinking_delta"):
    thinking: str = ""


class InputPiece(Struct, tag="input_json_delta"):
    partial_json: str = ""


class SignaturePiece(Struct, tag="signature_delta"):
    signature: str


class MessageEnding(Struct):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageStart(Struct, tag="message_start"):
    message: MessageReply


class BlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: Block


class BlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: TextPiece | ThinkingPiece | InputPiece | SignaturePiece


class BlockStop(Struct, tag="content_block_stop"):
    index: int


class MessageDelta(Struct, tag="message_delta"):
    delta: MessageEnding
    usage: MessageUsage


class MessageStop(Struct, tag="message_stop"):
    pass


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop


def framed(event: Struct) -> bytes:
    """Encode a server-sent event, named after its type: the SDKs skip an event that has no name."""
    return b"event: %b\ndata: %b\n\n" % (str(event.__struct_config__.tag).encode(), encode(event))


_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",  # in a stream, only this type makes a client retry
}


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail
    request_id: str


def describe(error: Exception, request_id: str) -> tuple[int, MessagesError]:
    status, body = errors.describe(error)
    message = body.error.message
    # Anthropic's errors have no code, so clients look for these words.
    if isinstance(error, ContextLengthError):
        message = f"prompt is too long: {message}"
    detail = MessagesErrorDetail(_KINDS.get(status, "invalid_request_error"), message)
    return status, MessagesError(detail, request_id)
