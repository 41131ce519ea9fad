"""GET /v1/models."""

from aiohttp import web
from msgspec import Struct

from aioinfer.app import Model
from aioinfer.http.exchange import Exchange, json_response
from aioinfer.http.options import served_name


class ModelCard(Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "aioinfer"
    root: str
    parent: str | None = None
    max_model_len: int


class ModelList(Struct, kw_only=True):
    object: str = "list"
    data: list[ModelCard]


async def every(exchange: Exchange, model: Model) -> web.Response:
    names = [*model.config.model_names, *(adapter.name for adapter in model.engine.adapters)]
    return json_response(ModelList(data=[_card(model, name) for name in names]))


async def one(exchange: Exchange, model: Model) -> web.Response:
    name = exchange.http.match_info["id"]
    served_name(model, name)
    return json_response(_card(model, name))


def _card(model: Model, name: str) -> ModelCard:
    adapter = model.engine.adapters.get(name)
    return ModelCard(
        id=name,
        created=adapter.created if adapter else model.ready_since,
        root=adapter.source if adapter else model.config.model,
        parent=model.config.model_names[0] if adapter else None,
        max_model_len=model.engine.limits.max_length,
    )
