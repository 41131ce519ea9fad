"""The routes of pooling models: /v1/embeddings, /classify, /v1/score and /v1/rerank."""

import asyncio
import time
from base64 import b64encode
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np
import orjson
from aiohttp import web
from msgspec import Meta, Raw, Struct

from aioinfer.app import Model
from aioinfer.engine.request import Usage
from aioinfer.engine.vectors import Floats, How
from aioinfer.errors import RequestError
from aioinfer.http.core.conversation import Messages, to_conversation
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.options import (
    Count,
    CountOrAll,
    Int64,
    Prompts,
    Short,
    adapter_name,
    given,
    prompt_list,
)
from aioinfer.http.core.tools import Tools
from aioinfer.text.prompts import Truncation

T = TypeVar("T")
Texts = str | Annotated[list[str], Meta(min_length=1)]

_MANY_VALUES = 1 << 15  # take a millisecond to write out, so more are written off the loop


class PoolingOptions(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    priority: Int64 | None = None
    cache_salt: Short | None = None

    def how(self, model: Model, field: str) -> How:
        truncation, longest = None, model.engine.limits.max_length
        if (keep := self.truncate_prompt_tokens) is not None:
            keep = longest if keep == -1 else min(keep, longest)
            truncation = Truncation(keep, self.truncation_side or "right")
        return How(
            field=field,
            adapter=adapter_name(model, self.model),
            truncation=truncation,
            add_special_tokens=given(self.add_special_tokens, field != "messages"),
            activate=given(self.use_activation, given(self.activation, self.normalize)),
            priority=self.priority or 0,
            cache_salt=self.cache_salt or "",
        )


class InputsRequest(PoolingOptions, kw_only=True):
    """Either `input` or `messages`."""

    input: Prompts | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    async def inputs(self, model: Model) -> tuple[list[Any], How]:
        if self.input is not None and self.messages is None:
            return prompt_list(self.input, "input"), self.how(model, "input")
        if self.input is not None or self.messages is None:
            raise RequestError("Send either `input` or `messages`.", "input")
        self.add_generation_prompt = bool(self.add_generation_prompt)  # nothing is to follow
        conversation = to_conversation(self.messages, self)
        return [await model.prompter.to_text(conversation)], self.how(model, "messages")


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
    prefix: str, exchange: Exchange, model: Model, how: How, data: list[T], tokens: int
) -> Listing[T]:
    name, usage = model.name_of(how.adapter), PoolingUsage.of(exchange, tokens)
    return Listing(f"{prefix}-{exchange.id}", "list", int(time.time()), name, data, usage)


class EmbeddingRequest(InputsRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class Embedding(Struct, gc=False):
    index: int
    object: str
    embedding: list[float] | str


async def embed(exchange: Exchange, model: Model, body: EmbeddingRequest) -> web.Response:
    inputs, how = await body.inputs(model)
    vectors, tokens = await model.vectors.embed(inputs, how, body.dimensions)
    write = _as_base64 if body.encoding_format == "base64" else _as_floats

    def respond() -> web.Response:
        data = [Embedding(index, "embedding", write(each)) for index, each in enumerate(vectors)]
        return json_response(listing("embd", exchange, model, how, data, tokens))

    return await asyncio.to_thread(respond) if vectors.size > _MANY_VALUES else respond()


def _as_base64(vector: Floats) -> str:
    return b64encode(vector.astype("<f4").tobytes()).decode()


def _as_floats(vector: Floats) -> Any:
    """With the digits that float32 needs, which are half of a Python float's."""
    return Raw(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))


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
