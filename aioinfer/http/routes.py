"""The table of routes, from which both the router and the OpenAPI document are made."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from aiohttp import web
from msgspec import Raw
from msgspec.json import encode

from aioinfer.api.chat import ChatRequest
from aioinfer.api.completions import CompletionRequest
from aioinfer.api.pooling import EmbeddingRequest, InputsRequest, PoolingRequest
from aioinfer.api.scoring import RerankRequest, ScoreRequest
from aioinfer.app.assembly import Model, Task
from aioinfer.app.catalog import ServedModel
from aioinfer.config.server import Config
from aioinfer.errors import RequestError
from aioinfer.http import models, pooling, scoring, tokenization
from aioinfer.http.access import require_admin
from aioinfer.http.audio import handlers as audio
from aioinfer.http.audio.replies import (
    Transcript,
    TranscriptDelta,
    TranscriptDone,
)
from aioinfer.http.audio.request import AudioRequest
from aioinfer.http.completions import chat, text
from aioinfer.http.completions.reply import Reply
from aioinfer.http.core.body import decode
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.messages import handlers as messages
from aioinfer.http.messages.output import MessageEvent, MessageReply, MessagesError, TokenCount
from aioinfer.http.messages.request import MessagesPrompt, MessagesRequest
from aioinfer.http.pooling import Listing
from aioinfer.http.responses import handlers as responses
from aioinfer.http.responses.input_items import ResponseItemList
from aioinfer.http.responses.output import (
    Response,
    ResponseDeleted,
    ResponseEvent,
    ResponseInputTokens,
)
from aioinfer.http.responses.request import ResponseRequest
from aioinfer.http.responses.store import Store
from aioinfer.http.status import Load, Status, Version
from aioinfer.http.training.control import Reset, reset_prefix_cache
from aioinfer.replicas.health import Health

_INVOCATIONS = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/embeddings": ("input", "messages"),
    "/classify": ("input", "messages"),
    "/v1/rerank": ("query",),
    "/v1/score": ("text_1", "queries", "data_1"),
}
"""The routes that /invocations tries, in vLLM's order, and the fields that choose each."""


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handler: Callable[..., Awaitable[web.StreamResponse]]
    """Takes the exchange, then the catalog or model that the route `needs`, then any body."""
    needs: Literal["nothing", "key", "catalog", "model"]
    """"key" needs the API key. "catalog" and "model" need a server that has started as well."""
    reply: Any
    """The reply's struct, or its media type if it has no struct."""
    body: Any = None
    chunk: Any = None
    """The type of each event when the reply is streamed."""
    task: Task | None = None
    """The task that the route queues for the engine, if any."""
    aliases: tuple[str, ...] = ()
    is_queued: bool = True
    """False for a route that must work while the queue is full, as it may be during a pause."""
    guard: Callable[[], None] | None = None
    """Raises if the client may not call the route, before any model is loaded or woken for it."""

    def check_task(self, model: Model | ServedModel, routes: "Sequence[Route]") -> None:
        if self.task not in model.tasks:
            paths = ", ".join(route.path for route in routes if route.task in model.tasks)
            raise RequestError(f"This model cannot serve {self.path}. It serves {paths}.", "model")


def _post(path: str, summary: str, handler: Any, body: Any, reply: Any, **more: Any) -> Route:
    return Route("POST", path, summary, handler, "model", reply, body, **more)


def model_routes(config: Config) -> list[Route]:
    store = Store(config.responses_store_bytes)
    stored = "/v1/responses/{id}"
    return [
        _post(
            "/v1/chat/completions",
            "Reply to a conversation.",
            chat.create,
            ChatRequest,
            Reply[chat.ChatChoice],
            chunk=Reply[chat.ChatChunkChoice],
            task="generate",
        ),
        _post(
            "/v1/completions",
            "Continue text or token ids, one prompt or several.",
            text.create,
            CompletionRequest,
            Reply[text.TextChoice],
            chunk=Reply[text.TextChoice],
            task="generate",
        ),
        _post(
            "/v1/responses",
            "Reply to a conversation of items, or continue a stored one.",
            partial(responses.create, store),
            ResponseRequest,
            Response,
            chunk=ResponseEvent,
            task="generate",
        ),
        _post(
            "/v1/responses/input_tokens",
            "Count the prompt tokens of a /v1/responses request.",
            partial(responses.count, store),
            ResponseRequest,
            ResponseInputTokens,
        ),
        Route(
            "GET",
            f"{stored}/input_items",
            "The items that a stored response answered.",
            partial(responses.list_input_items, store),
            "key",
            ResponseItemList,
        ),
        Route(
            "GET", stored, "A stored response.", partial(responses.retrieve, store), "key", Response
        ),
        Route(
            "DELETE",
            stored,
            "Delete a stored response.",
            partial(responses.delete, store),
            "key",
            ResponseDeleted,
        ),
        _post(
            "/v1/messages",
            "Reply to a conversation, as Anthropic's API does.",
            messages.create,
            MessagesRequest,
            MessageReply,
            chunk=MessageEvent | MessagesError,
            task="generate",
        ),
        _post(
            "/v1/messages/count_tokens",
            "Count the prompt tokens of a /v1/messages request.",
            messages.count,
            MessagesPrompt,
            TokenCount,
        ),
        _post(
            "/v1/audio/transcriptions",
            "Write down the speech in a recording.",
            audio.create,
            AudioRequest,
            Transcript,
            chunk=TranscriptDelta | TranscriptDone,
            task="transcribe",
        ),
        _post(
            "/v1/audio/translations",
            "Translate the speech in a recording into English.",
            partial(audio.create, translates=True),
            AudioRequest,
            Transcript,
            chunk=TranscriptDelta | TranscriptDone,
            task="transcribe",
        ),
        _post(
            "/v1/embeddings",
            "Make a vector of each text.",
            pooling.embed,
            EmbeddingRequest,
            Listing[pooling.Embedding],
            task="embed",
        ),
        _post(
            "/classify",
            "Score each text's labels.",
            pooling.classify,
            InputsRequest,
            Listing[pooling.Classification],
            task="classify",
            aliases=("/v1/classify",),
        ),
        _post(
            "/pooling",
            "Make each text's vector or scores, whichever the model gives.",
            pooling.pool,
            PoolingRequest,
            Listing[pooling.Pooled],
        ),
        _post(
            "/v1/score",
            "Score pairs of texts.",
            scoring.score,
            ScoreRequest,
            Listing[scoring.PairScore],
            task="score",
            aliases=("/score",),
        ),
        _post(
            "/v1/rerank",
            "Order documents by how well they answer a query.",
            scoring.rerank,
            RerankRequest,
            scoring.Ranking,
            task="score",
            aliases=("/rerank", "/v2/rerank"),
        ),
        _post(
            "/v1/load_lora_adapter",
            "Load an adapter from the server's disk.",
            models.load_adapter,
            models.LoadRequest,
            "text/plain",
        ),
        _post(
            "/v1/unload_lora_adapter",
            "Unload an adapter. Its running requests finish.",
            models.unload_adapter,
            models.UnloadRequest,
            "text/plain",
        ),
        _post(
            "/tokenize",
            "Turn text or a conversation into token ids.",
            tokenization.tokenize,
            tokenization.TokenizeRequest,
            tokenization.Tokenized,
        ),
        _post(
            "/detokenize",
            "Turn token ids into text.",
            tokenization.detokenize,
            tokenization.DetokenizeRequest,
            tokenization.Detokenized,
        ),
        Route(
            "GET",
            "/tokenizer_info",
            "The tokenizer's settings and chat template.",
            tokenization.tokenizer_info,
            "model",
            "application/json",
        ),
    ]


def all_routes(config: Config, status: Status) -> list[Route]:
    routes = model_routes(config)
    named = "/v1/models/{id:.+}"
    may_reset_cache = config.allow_reset_prefix_cache or config.server_dev_mode
    return [
        *routes,
        Route(
            "GET",
            "/v1/models",
            "The names served.",
            models.list_models,
            "catalog",
            models.ModelList,
        ),
        Route("GET", named, "One served name.", models.retrieve_model, "catalog", models.ModelCard),
        Route(
            "PUT",
            named,
            "Add a model under this name, or replace the one that has it. The body holds flags.",
            models.put_model,
            "catalog",
            models.ModelCard,
            dict[str, Any],
        ),
        Route(
            "DELETE",
            named,
            "Remove a model. Its running requests finish.",
            models.delete_model,
            "catalog",
            models.ModelDeleted,
        ),
        _post(
            "/invocations",
            "For SageMaker: whichever route the body's fields are meant for.",
            partial(_invoke, routes),
            dict[str, Raw],
            "application/json",
        ),
        _post(
            "/reset_prefix_cache",
            "Forget every cached prefix, if --allow-reset-prefix-cache is given.",
            reset_prefix_cache,
            None,
            Reset,
            guard=partial(require_admin, may_reset_cache, "--allow-reset-prefix-cache"),
        ),
        Route("GET", "/version", "The server's version.", status.version, "key", Version),
        Route("GET", "/load", "How many requests are being served.", status.load, "key", Load),
        Route("GET", "/health", "200 while ready, else 503.", status.health, "nothing", Health),
        Route("GET", "/live", "As /health, but always 200.", status.live, "nothing", Health),
        Route("GET", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("POST", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("GET", "/metrics", "For Prometheus.", status.metrics, "nothing", "text/plain"),
    ]


async def _invoke(
    routes: Sequence[Route], exchange: Exchange, model: Model, body: dict[str, Raw]
) -> web.StreamResponse:
    model.engine.check_room()
    if adapter := exchange.http.headers.get("X-Amzn-SageMaker-Adapter-Identifier"):
        body["model"] = Raw(encode(adapter.encode(errors="replace").decode()))
    served = {route.path: route for route in routes if route.task in model.tasks}
    choices = [
        (field, served[path])
        for path, fields in _INVOCATIONS.items()
        if path in served
        for field in fields
    ]
    for field, route in choices:
        if field in body and body[field] != Raw(b"null"):
            decoded = await decode(encode(body), route.body)
            exchange.merge_scheduling(decoded)
            return await route.handler(exchange, model, decoded)
    names = "`, `".join(dict.fromkeys(field for field, _ in choices))
    raise RequestError(f"The body must have one of `{names}`, for this model.")
