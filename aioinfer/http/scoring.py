"""POST /v1/score and /v1/rerank, which score pairs of texts with a pooling model."""

from typing import Any

import numpy as np
from aiohttp import web
from msgspec import Struct
from msgspec.structs import asdict

from aioinfer.api.options import served_name
from aioinfer.api.scoring import Document, RerankRequest, ScoreRequest
from aioinfer.app.assembly import Model
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.pooling import PoolingUsage, listing


class PairScore(Struct):
    index: int
    object: str
    score: float


class RankedDocument(Struct, omit_defaults=True):
    text: str | None = None
    multi_modal: list[dict[str, Any]] | None = None

    @classmethod
    def of(cls, document: str | Document) -> "RankedDocument":
        if isinstance(document, str):
            return cls(document)
        parts = [
            {name: value for name, value in asdict(part).items() if value is not None}
            for part in document.content or ()
        ]
        return cls(document.text, parts or None)


class Ranked(Struct):
    index: int
    document: RankedDocument | None
    relevance_score: float


class Ranking(Struct):
    id: str
    model: str
    usage: PoolingUsage
    results: list[Ranked]


async def score(exchange: Exchange, model: Model, body: ScoreRequest) -> web.Response:
    name = served_name(model, body.model)
    pooled = await body.score(model)
    data = [PairScore(index, "score", value) for index, value in enumerate(pooled.values.tolist())]
    return json_response(listing("score", exchange, name, data, pooled))


async def rerank(exchange: Exchange, model: Model, body: RerankRequest) -> web.Response:
    name = served_name(model, body.model)
    documents = body.documents if isinstance(body.documents, list) else [body.documents]
    pooled = await body.score(model)
    scores = pooled.values
    echoes = body.return_documents is not False
    results = [
        Ranked(index, RankedDocument.of(documents[index]) if echoes else None, float(scores[index]))
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    usage = PoolingUsage.of(exchange, pooled.num_tokens)
    return json_response(Ranking(f"rerank-{exchange.id}", name, usage, results))
