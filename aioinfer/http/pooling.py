"""The routes of pooling models: /v1/embeddings, /classify and /pooling."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import orjson
from aiohttp import web
from msgspec import Raw, Struct

from aioinfer.api.options import served_name
from aioinfer.api.pooling import EmbeddingRequest, InputsRequest, PoolingRequest
from aioinfer.app.assembly import Model
from aioinfer.checkpoint.pooling import Floats
from aioinfer.engine.request import Usage
from aioinfer.engine.vectors import PoolingResult
from aioinfer.errors import RequestError
from aioinfer.http.core.exchange import Exchange, json_response

T = TypeVar("T")

_MAX_VALUES_ON_LOOP = 1 << 15  # more take over a millisecond to encode, so a thread does it


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0

    @classmethod
    def of(cls, exchange: Exchange, tokens: int) -> "PoolingUsage":
        exchange.usage = Usage(tokens, 0, 0)
        return cls(tokens, tokens)


class Listing(Struct, Generic[T]):
    id: str
    object: str
    created: int
    model: str
    data: list[T]
    usage: PoolingUsage


def listing(
    prefix: str, exchange: Exchange, name: str, data: list[T], pooled: PoolingResult
) -> Listing[T]:
    usage = PoolingUsage.of(exchange, pooled.num_tokens)
    return Listing(f"{prefix}-{exchange.id}", "list", int(time.time()), name, data, usage)


class Embedding(Struct, gc=False):
    index: int
    object: str
    embedding: list[float] | str


class Pooled(Struct, gc=False):
    index: int
    object: str
    data: list[float] | str


async def embed(exchange: Exchange, model: Model, body: EmbeddingRequest) -> web.Response:
    name = served_name(model, body.model)
    pooled = await body.embed(model)
    reply: Listing[Embedding] = listing("embd", exchange, name, [], pooled)
    return await _with_vectors(reply, Embedding, "embedding", pooled.values, body)


async def pool(exchange: Exchange, model: Model, body: PoolingRequest) -> web.Response:
    """Return an embedding model's vectors, or a classifier's scores."""
    task = "classify" if "classify" in model.tasks else "embed"
    if body.task not in (None, task):
        raise RequestError(f"This model cannot {body.task}. Its `task` is {task}.", "task")
    model.engine.check_room()
    name = served_name(model, body.model)
    if task == "classify" and body.dimensions:
        raise RequestError("`dimensions` cannot shorten a classifier's scores.", "dimensions")
    pooled = await (body.embed(model) if task == "embed" else body.classify(model))
    reply: Listing[Pooled] = listing("pool", exchange, name, [], pooled)
    return await _with_vectors(reply, Pooled, "pooling", pooled.values, body)


async def _with_vectors(
    reply: Listing[T],
    entry: Callable[[int, str, Any], T],
    kind: str,
    vectors: Floats,
    body: EmbeddingRequest,
) -> web.Response:
    write = _as_base64 if body.encoding_format == "base64" else _as_floats

    def respond() -> web.Response:
        reply.data = [entry(index, kind, write(each)) for index, each in enumerate(vectors)]
        return json_response(reply)

    return await asyncio.to_thread(respond) if vectors.size > _MAX_VALUES_ON_LOOP else respond()


def _as_base64(vector: Floats) -> str:
    return b64encode(vector.astype("<f4").tobytes()).decode()


def _as_floats(vector: Floats) -> Any:
    """Encode a vector with only the digits that float32 needs: half as many as a Python float's."""
    return Raw(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


async def classify(exchange: Exchange, model: Model, body: InputsRequest) -> web.Response:
    name = served_name(model, body.model)
    pooled = await body.classify(model)
    labels = model.checkpoint.pooler.labels
    data = [
        Classification(index, labels[probs.argmax()], probs.tolist(), len(labels))
        for index, probs in enumerate(pooled.values)
    ]
    return json_response(listing("classify", exchange, name, data, pooled))
