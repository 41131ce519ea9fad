"""Every route, once: the router and the OpenAPI document are both made from this table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from aioinfer.http import chat, completions, models, tokenization
from aioinfer.http.gate import Health
from aioinfer.http.reply import Reply
from aioinfer.http.status import Load, Status, Version


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handler: Callable[..., Awaitable[web.StreamResponse]]
    """Takes the exchange, then the model if it `needs` that, then the body if it has one."""
    needs: Literal["nothing", "key", "model", "room"]
    """Each includes those before it. `room` is a place in the queue."""
    reply: Any
    """A struct, or the media type of what is not one."""
    body: Any = None
    chunk: Any = None
    """What each event holds when the reply is streamed."""


def all_routes(status: Status) -> list[Route]:
    text_reply = Reply[completions.TextChoice]
    return [
        Route(
            "POST",
            "/v1/chat/completions",
            "Reply to a conversation.",
            chat.create,
            "room",
            Reply[chat.ChatChoice],
            chat.ChatRequest,
            Reply[chat.ChatChunkChoice],
        ),
        Route(
            "POST",
            "/v1/completions",
            "Continue text or token ids, one prompt or several.",
            completions.create,
            "room",
            text_reply,
            completions.CompletionRequest,
            text_reply,
        ),
        Route(
            "POST",
            "/tokenize",
            "Turn text or a conversation into token ids.",
            tokenization.tokenize,
            "model",
            tokenization.Tokenized,
            tokenization.TokenizeRequest,
        ),
        Route(
            "POST",
            "/detokenize",
            "Turn token ids into text.",
            tokenization.detokenize,
            "model",
            tokenization.Detokenized,
            tokenization.DetokenizeRequest,
        ),
        Route("GET", "/v1/models", "The names served.", models.every, "model", models.ModelList),
        Route("GET", "/v1/models/{id:.+}", "One of them.", models.one, "model", models.ModelCard),
        Route("GET", "/version", "The server's version.", status.version, "key", Version),
        Route("GET", "/load", "How many requests are being served.", status.load, "key", Load),
        Route("GET", "/health", "200 while ready, else 503.", status.health, "nothing", Health),
        Route("GET", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("POST", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("GET", "/metrics", "For Prometheus.", status.metrics, "nothing", "text/plain"),
    ]
