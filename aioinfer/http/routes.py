"""Every route, once: the router and the OpenAPI document are both made from this table."""

from typing import Any

from aioinfer.http import (
    adapters,
    chat,
    completions,
    embeddings,
    messages,
    models,
    scoring,
    tokenization,
)
from aioinfer.http.gate import Health
from aioinfer.http.pooling import InputsRequest, Listing
from aioinfer.http.reply import Reply
from aioinfer.http.responses import response_routes
from aioinfer.http.route import Route
from aioinfer.http.status import Load, Status, Version


def _post(path: str, summary: str, handler: Any, body: Any, reply: Any, **more: Any) -> Route:
    return Route("POST", path, summary, handler, "model", reply, body, **more)


def model_routes() -> list[Route]:
    return [
        _post(
            "/v1/chat/completions",
            "Reply to a conversation.",
            chat.create,
            chat.ChatRequest,
            Reply[chat.ChatChoice],
            chunk=Reply[chat.ChatChunkChoice],
            task="generate",
        ),
        _post(
            "/v1/completions",
            "Continue text or token ids, one prompt or several.",
            completions.create,
            completions.CompletionRequest,
            Reply[completions.TextChoice],
            chunk=Reply[completions.TextChoice],
            task="generate",
        ),
        *response_routes(),
        *messages.ROUTES,
        _post(
            "/v1/embeddings",
            "Make a vector of each text.",
            embeddings.create,
            embeddings.EmbeddingRequest,
            Listing[embeddings.Embedding],
            task="embed",
        ),
        _post(
            "/classify",
            "Score each text's labels.",
            scoring.classify,
            InputsRequest,
            Listing[scoring.Classification],
            task="classify",
            aliases=("/v1/classify",),
        ),
        _post(
            "/v1/score",
            "Score pairs of texts.",
            scoring.score,
            scoring.ScoreRequest,
            Listing[scoring.PairScore],
            task="score",
            aliases=("/score",),
        ),
        _post(
            "/v1/rerank",
            "Order documents by how well they answer a query.",
            scoring.rerank,
            scoring.RerankRequest,
            scoring.Ranking,
            task="score",
            aliases=("/rerank", "/v2/rerank"),
        ),
        _post(
            "/v1/load_lora_adapter",
            "Load an adapter from the server's disk.",
            adapters.load,
            adapters.LoadRequest,
            "text/plain",
        ),
        _post(
            "/v1/unload_lora_adapter",
            "Unload an adapter. Its running requests finish.",
            adapters.unload,
            adapters.UnloadRequest,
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
        Route("GET", "/v1/models", "The names served.", models.every, "model", models.ModelList),
        Route("GET", "/v1/models/{id:.+}", "One of them.", models.one, "model", models.ModelCard),
    ]


def all_routes(status: Status) -> list[Route]:
    return [
        *model_routes(),
        Route("GET", "/version", "The server's version.", status.version, "key", Version),
        Route("GET", "/load", "How many requests are being served.", status.load, "key", Load),
        Route("GET", "/health", "200 while ready, else 503.", status.health, "nothing", Health),
        Route("GET", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("POST", "/ping", "The same as /health.", status.health, "nothing", Health),
        Route("GET", "/metrics", "For Prometheus.", status.metrics, "nothing", "text/plain"),
    ]
