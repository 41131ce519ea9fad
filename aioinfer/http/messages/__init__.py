"""Anthropic's Messages API, as a translation to and from the one conversation type."""

from aioinfer.http.messages import handlers
from aioinfer.http.messages.errors import MessagesError, describe
from aioinfer.http.messages.request import MessagesPrompt, MessagesRequest
from aioinfer.http.messages.wire import MessageEvent, MessageReply, TokenCount
from aioinfer.http.route import Route

__all__ = ["PATH", "ROUTES", "MessagesError", "describe"]

PATH = "/v1/messages"
"""Every error at or below it has Anthropic's shape."""

ROUTES = (
    Route(
        "POST",
        PATH,
        "Reply to a conversation, as Anthropic's API does.",
        handlers.create,
        "model",
        MessageReply,
        MessagesRequest,
        chunk=MessageEvent | MessagesError,
        task="generate",
    ),
    Route(
        "POST",
        f"{PATH}/count_tokens",
        "Count the tokens of such a conversation.",
        handlers.count_tokens,
        "model",
        TokenCount,
        MessagesPrompt,
    ),
)
