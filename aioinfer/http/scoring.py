"""POST /classify, /v1/score and /v1/rerank."""

from typing import Annotated

import numpy as np
from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.app import Model
from aioinfer.errors import RequestError
from aioinfer.http.exchange import Exchange, json_response
from aioinfer.http.options import Count
from aioinfer.http.pooling import InputsRequest, PoolingOptions, PoolingUsage, listing

Texts = str | Annotated[list[str], Meta(min_length=1)]


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ScoreRequest(PoolingOptions, kw_only=True):
    """Each of the two sides has had several names."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def side(self, *names: str) -> tuple[str, list[str]]:
        stated = [name for name in names if getattr(self, name) is not None]
        if len(stated) != 1:
            raise RequestError(f"Send one of `{'`, `'.join(names)}`.", names[0])
        texts = getattr(self, stated[0])
        return stated[0], [texts] if isinstance(texts, str) else texts


class PairScore(Struct):
    index: int
    object: str
    score: float


class Document(Struct):
    text: str


class RerankRequest(PoolingOptions, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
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


async def classify(exchange: Exchange, model: Model, body: InputsRequest) -> web.Response:
    inputs, how = await body.inputs(model)
    scores, tokens = await model.vectors.classify(inputs, how)
    labels = model.checkpoint.pooler.labels
    data = [
        Classification(index, labels[line.argmax()], line.tolist(), len(labels))
        for index, line in enumerate(scores)
    ]
    return json_response(listing("classify", exchange, model, how, data, tokens))


async def score(exchange: Exchange, model: Model, body: ScoreRequest) -> web.Response:
    first, queries = body.side("text_1", "queries", "data_1")
    second, texts = body.side("text_2", "documents", "items", "data_2")
    if len(queries) not in (1, len(texts)):
        raise RequestError(f"`{first}` must be one text, or as many as `{second}`.", first)
    how = body.how(model, second)
    scores, tokens = await model.vectors.score(queries, texts, how)
    data = [PairScore(index, "score", value) for index, value in enumerate(scores.tolist())]
    return json_response(listing("score", exchange, model, how, data, tokens))


async def rerank(exchange: Exchange, model: Model, body: RerankRequest) -> web.Response:
    how = body.how(model, "documents")
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, tokens = await model.vectors.score([body.query], texts, how)
    echoes = body.return_documents is not False
    results = [
        Ranked(index, Document(texts[index]) if echoes else None, float(scores[index]))
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    name, usage = model.name_of(how.adapter), PoolingUsage.of(exchange, tokens)
    return json_response(Ranking(f"rerank-{exchange.id}", name, usage, results))
