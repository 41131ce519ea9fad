"""POST /v1/embeddings."""

import asyncio
from base64 import b64encode
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from msgspec import Meta, Raw, Struct

from aioinfer.app import Model
from aioinfer.engine.vectors import Floats
from aioinfer.http.exchange import Exchange, json_response
from aioinfer.http.pooling import InputsRequest, listing

_MANY_VALUES = 1 << 15  # take a millisecond to write out, so more are written off the loop


class EmbeddingRequest(InputsRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class Embedding(Struct, gc=False):
    index: int
    object: str
    embedding: list[float] | str


async def create(exchange: Exchange, model: Model, body: EmbeddingRequest) -> web.Response:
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
