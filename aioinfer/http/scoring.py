"""POST /v1/score and /v1/rerank, which score pairs of texts with a pooling model."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.app.assembly import Model
from aioinfer.engine.vectors import PoolingParams
from aioinfer.errors import RequestError
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.options import (
    Count,
)
from aioinfer.http.core.unsupported import Refused
from aioinfer.http.pooling import PoolingOptions, PoolingUsage, listing

Texts = str | Annotated[list[str], Meta(min_length=1)]


class PairOptions(PoolingOptions, kw_only=True):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    instruction: str | None = None
    chat_template_kwargs: Refused = None

    def params(self, model: Model, field: str) -> PoolingParams:
        return replace(
            super().params(model, field),
            max_query_tokens=self.max_tokens_per_query,
            max_document_tokens=self.max_tokens_per_doc,
            instruction=self.instruction,
        )


class ScoreRequest(PairOptions, kw_only=True):
    """vLLM has several names for each side of the pairs."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def one_of(self, *names: str) -> tuple[str, list[str]]:
        """Return which of these synonymous fields was sent, and its texts."""
        sent = [name for name in names if getattr(self, name) is not None]
        if len(sent) != 1:
            raise RequestError(f"Send one of `{'`, `'.join(names)}`.", names[0])
        texts = getattr(self, sent[0])
        return sent[0], [texts] if isinstance(texts, str) else texts


class PairScore(Struct):
    index: int
    object: str
    score: float


class Document(Struct):
    text: str


class RerankRequest(PairOptions, kw_only=True):
    query: str
    documents: str | Annotated[list[str | Document], Meta(min_length=1)]
    top_n: Count | None = None
    return_documents: bool | None = None


class Ranked(Struct):
    index: int
    document: Document | None
    relevance_score: float


class Ranking(Struct):
    id: str
    model: str
    usage: PoolingUsage
    results: list[Ranked]


async def score(exchange: Exchange, model: Model, body: ScoreRequest) -> web.Response:
    first, queries = body.one_of("text_1", "queries", "data_1")
    second, texts = body.one_of("text_2", "documents", "items", "data_2")
    if len(queries) not in (1, len(texts)):
        raise RequestError(f"`{first}` must be one text, or as many as `{second}`.", first)
    params = body.params(model, second)
    scores, tokens = await model.vectors.score(queries, texts, params)
    data = [PairScore(index, "score", value) for index, value in enumerate(scores.tolist())]
    return json_response(listing("score", exchange, model, params, data, tokens))


async def rerank(exchange: Exchange, model: Model, body: RerankRequest) -> web.Response:
    params = body.params(model, "documents")
    documents = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in documents]
    scores, tokens = await model.vectors.score([body.query], texts, params)
    echoes = body.return_documents is not False
    results = [
        Ranked(index, Document(texts[index]) if echoes else None, float(scores[index]))
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    name = model.name_of(params.adapter)
    usage = PoolingUsage.of(exchange, tokens)
    return json_response(Ranking(f"rerank-{exchange.id}", name, usage, results))
