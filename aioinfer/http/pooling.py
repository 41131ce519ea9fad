"""The routes of pooling models: /v1/embeddings, /classify and /pooling."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Annotated, Any, Generic, Literal, TypeVar

import orjson
from aiohttp import web
from msgspec import Meta, Raw, Struct

from aioinfer.app.assembly import Model
from aioinfer.checkpoint.pooling import Floats
from aioinfer.engine.request import Usage
from aioinfer.engine.vectors import PoolingParams, PoolingResult
from aioinfer.errors import RequestError
from aioinfer.http.core.chat_messages import Messages, to_conversation
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.options import (
    CountOrAll,
    Prompts,
    adapter_name,
    or_default,
    prompt_list,
    served_name,
)
from aioinfer.http.core.scheduling import Scheduling
from aioinfer.http.core.tools import Tools
from aioinfer.http.core.unsupported import Refused
from aioinfer.text.prompts import Truncation

T = TypeVar("T")

_MAX_VALUES_ON_LOOP = 1 << 15  # more take over a millisecond to encode, so a thread does it


class PoolingOptions(Scheduling, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    padding: Refused = None
    media_io_kwargs: Refused = None

    def params(self, model: Model, field: str) -> PoolingParams:
        truncation = None
        longest = model.engine.limits.max_length
        if (keep := self.truncate_prompt_tokens) is not None:
            keep = longest if keep == -1 else min(keep, longest)
            truncation = Truncation(keep, self.truncation_side or "right")
        return PoolingParams(
            field=field,
            adapter=adapter_name(model, self.model),
            truncation=truncation,
            add_special_tokens=or_default(self.add_special_tokens, field != "messages"),
            activate=or_default(self.use_activation, or_default(self.activation, self.normalize)),
            priority=self.priority or 0,
            cache_salt=self.scoped_salt(),
            image_settings=self.mm_processor_kwargs,
        )


class InputsRequest(PoolingOptions, kw_only=True):
    """Either `input` or `messages`."""

    input: Prompts | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template: Refused = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    async def classify(self, model: Model) -> PoolingResult:
        return await model.vectors.classify(*self._inputs(model))

    def _inputs(self, model: Model) -> tuple[list[Any], PoolingParams]:
        if self.input is not None and self.messages is None:
            return prompt_list(self.input, "input"), self.params(model, "input")
        if self.input is not None or self.messages is None:
            raise RequestError("Send either `input` or `messages`.", "input")
        # False by default, since no reply follows.
        self.add_generation_prompt = bool(self.add_generation_prompt)
        conversation = to_conversation(self.messages, self, omit_files=model.config.omit_images)
        return [conversation], self.params(model, "messages")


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


class EmbeddingRequest(InputsRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None

    async def embed(self, model: Model) -> PoolingResult:
        return await model.vectors.embed(*self._inputs(model), self.dimensions)


class Embedding(Struct, gc=False):
    index: int
    object: str
    embedding: list[float] | str


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: Literal["embed", "classify"] | None = None
    """vLLM's `token_embed` and `token_classify` are refused: there is no output for each token."""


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
