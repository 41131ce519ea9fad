"""The names served: /v1/models, and the routes that load and unload LoRA adapters."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.api.options import served_name
from aioinfer.app.assembly import Model
from aioinfer.errors import RequestError
from aioinfer.http.access import require_admin
from aioinfer.http.core.exchange import Exchange, json_response

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$(?!\n)"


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


async def list_models(exchange: Exchange, model: Model) -> web.Response:
    names = [*model.config.model_names, *(adapter.name for adapter in model.engine.adapters)]
    return json_response(ModelList(data=[_card(model, name) for name in names]))


async def retrieve_model(exchange: Exchange, model: Model) -> web.Response:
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


class UnloadRequest(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256, pattern=_PRINTABLE)]


class LoadRequest(UnloadRequest, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=_PRINTABLE)]
    load_inplace: bool | None = None


async def load_adapter(exchange: Exchange, model: Model, body: LoadRequest) -> web.Response:
    _require_permission(model)
    await model.adapter_changes.load(body.lora_name, body.lora_path, bool(body.load_inplace))
    return _success(body, "added")


async def unload_adapter(exchange: Exchange, model: Model, body: UnloadRequest) -> web.Response:
    _require_permission(model)
    await model.adapter_changes.unload(body.lora_name)
    return _success(body, "removed")


def _require_permission(model: Model) -> None:
    require_admin(model.config.allow_runtime_lora, "--allow-runtime-lora", web.HTTPForbidden)
    if not model.config.adapter_slots:
        raise RequestError("This model takes no adapters. Start it with --enable-lora.")


def _success(body: UnloadRequest, verb: str) -> web.Response:
    """The reply has vLLM's wording, which scripts look for."""
    text = f"Success: LoRA adapter '{body.lora_name}' {verb} successfully."
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})
