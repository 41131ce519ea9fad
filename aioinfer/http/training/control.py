"""The routes that pause a model, put it to sleep, abort its requests and reset its caches."""

import re
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.api.fields import invalid_field
from aioinfer.api.options import served_name
from aioinfer.app.assembly import Model
from aioinfer.app.catalog import Catalog
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.replicas.control import PauseMode

Q = TypeVar("Q", bound=Struct)

_REPLY_ID = re.compile(r"(?:chatcmpl|cmpl|generate-tokens)-(.+)")


class PauseQuery(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class SleepQuery(Struct):
    level: Literal[0, 1, 2] = 1
    mode: PauseMode = "abort"


class ResetQuery(Struct):
    reset_running_requests: bool = False


class AbortRequest(Struct):
    request_ids: Annotated[list[str], Meta(max_length=1 << 16)] | None = None
    model: str | None = None


class Outcome(Struct):
    status: str


class Asleep(Outcome):
    level: int


class Awake(Outcome):
    tags: list[str] | None


class Aborted(Outcome):
    aborted: int


class IsPaused(Struct):
    is_paused: bool


class IsSleeping(Struct):
    is_sleeping: bool


class Reset(Struct):
    success: bool = True


def query_of(exchange: Exchange, kind: type[Q]) -> Q:
    try:
        return msgspec.convert(dict(exchange.http.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_field(str(error)) from None


async def pause(exchange: Exchange, model: Model) -> web.Response:
    query = query_of(exchange, PauseQuery)
    await model.control.pause(query.mode, query.clear_cache)
    return json_response(Outcome("paused"))


async def resume(_: Exchange, model: Model) -> web.Response:
    await model.control.resume()
    return json_response(Outcome("resumed"))


async def is_paused(_: Exchange, model: Model) -> web.Response:
    return json_response(IsPaused(model.control.is_paused))


async def abort_requests(_: Exchange, model: Model, body: AbortRequest) -> web.Response:
    """A request is named by its X-Request-Id, or by the `id` of its reply."""
    served_name(model, body.model)
    ids = None
    if body.request_ids:
        matches = filter(None, map(_REPLY_ID.fullmatch, body.request_ids))
        ids = {*body.request_ids, *(match[1] for match in matches)}
    return json_response(Aborted("aborted", model.engine.abort(ids)))


async def sleep(exchange: Exchange, model: Model) -> web.Response:
    query = query_of(exchange, SleepQuery)
    await model.control.sleep(query.level, query.mode)
    return json_response(Asleep("sleeping", query.level))


async def release_kv_cache(_: Exchange, model: Model) -> web.Response:
    await model.control.release_kv_cache()
    return json_response(Outcome("kv_cache_released"))


async def wake_up(exchange: Exchange, model: Model) -> web.Response:
    tags = exchange.http.query.getall("tags", None)
    is_awake = await model.control.wake_up(tags)
    return json_response(Awake("awake" if is_awake else "sleeping", tags))


async def is_sleeping(exchange: Exchange, catalog: Catalog) -> web.Response:
    """As in vLLM, a model that is only paused counts as sleeping. Asking wakes no model."""
    app = catalog.find(exchange.http.query.get("model")).app
    return json_response(IsSleeping(not (app and app.model) or app.model.control.is_paused))


async def reset_prefix_cache(exchange: Exchange, model: Model) -> web.Response:
    """This route has a flag of its own, for benchmarks that need none of the others."""
    running = query_of(exchange, ResetQuery).reset_running_requests
    await model.control.reset_caches(prefix=True, running=running)
    return json_response(Reset())


async def reset_encoder_cache(_: Exchange, model: Model) -> web.Response:
    await model.control.reset_caches(encoder=True)
    return web.Response()
