"""The names served: /v1/models, and the routes that change the models and their adapters."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from aioinfer.app.assembly import Model
from aioinfer.app.catalog import Catalog, ServedModel
from aioinfer.base.fairness import CLIENT
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError
from aioinfer.http.access import require_admin
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.replicas.health import ModelStatus

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$(?!\n)"
MAX_NAME_LENGTH = 256


class ModelCard(Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "aioinfer"
    root: str
    parent: str | None = None
    max_model_len: int
    status: ModelStatus | UnsetType = UNSET
    """Left out if one model has the server to itself."""


class ModelList(Struct, kw_only=True):
    object: str = "list"
    data: list[ModelCard]


class ModelDeleted(Struct, kw_only=True):
    id: str
    object: str = "model"
    deleted: bool = True


async def list_models(exchange: Exchange, catalog: Catalog) -> web.Response:
    """Listing a model never loads or wakes it."""
    cards = [_card(model, name) for model in catalog.models for name in model.names_for_client()]
    return json_response(ModelList(data=cards))


async def retrieve_model(exchange: Exchange, catalog: Catalog) -> web.Response:
    name = exchange.http.match_info["id"]
    return json_response(_card(catalog.find_listed(name), name))


async def put_model(exchange: Exchange, catalog: Catalog, flags: dict[str, Any]) -> web.Response:
    """Reply once the model serves. A model that it replaces may still be finishing requests."""
    name = _name_to_change(exchange, catalog)
    try:
        return json_response(_card(await catalog.put(name, flags), name))
    except ConfigError as error:
        raise RequestError(str(error), "model") from None


async def delete_model(exchange: Exchange, catalog: Catalog) -> web.Response:
    name = _name_to_change(exchange, catalog)
    await catalog.remove(name)
    return json_response(ModelDeleted(id=name))


def _name_to_change(exchange: Exchange, catalog: Catalog) -> str:
    require_admin(catalog.config.allow_runtime_models, "--allow-runtime-models")
    name = exchange.http.match_info["id"]
    if not (name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise RequestError(f"A model's name has up to {MAX_NAME_LENGTH} printable characters.")
    served = (each.config.model_names for each in catalog.models)
    _require_access(*next((names for names in served if name in names), (name,)))
    return name


def _require_access(*names: str) -> None:
    """An administrator changes only what it may use, so a key for metrics can change nothing."""
    if not CLIENT.get().may_use(*names):
        raise web.HTTPForbidden(
            text="This key's `models` in the keys file do not cover that model."
        )


def _card(model: ServedModel, name: str) -> ModelCard:
    adapter = None if name in model.config.model_names else model.adapters[name]
    report = model.report()
    return ModelCard(
        id=name,
        created=adapter.created if adapter else model.created,
        root=adapter.source if adapter else model.config.model,
        parent=model.config.model_names[0] if adapter else None,
        max_model_len=model.max_length,
        status=report.status if report else UNSET,
    )


class UnloadRequest(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH, pattern=_PRINTABLE)]
    model: str | None = None

    def choose_model(self, catalog: Catalog) -> ServedModel:
        """Return the base model. Adapters and models share one set of names across the server."""
        owners = [each for each in catalog.models if self.lora_name in each.adapters]
        takers = owners or [each for each in catalog.models if each.config.adapter_slots]
        model = catalog.find(self.model) if self.model or not takers else takers[0]
        _require_permission(model.config)
        _require_access(*model.config.model_names)
        if not self.model and len(takers) > 1:
            raise RequestError("Several models take adapters. Name one as `model`.", "model")
        for other in catalog.models:
            if other is not model and self.lora_name in (
                *other.config.model_names,
                *other.adapters,
            ):
                raise RequestError(f"Another model uses the name {self.lora_name!r}.", "lora_name")
        return model


class LoadRequest(UnloadRequest, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=_PRINTABLE)]
    load_inplace: bool | None = None


async def load_adapter(exchange: Exchange, model: Model, body: LoadRequest) -> web.Response:
    _require_permission(model.config)
    await model.adapter_changes.load(body.lora_name, body.lora_path, bool(body.load_inplace))
    return _success(body, "added")


async def unload_adapter(exchange: Exchange, model: Model, body: UnloadRequest) -> web.Response:
    _require_permission(model.config)
    await model.adapter_changes.unload(body.lora_name)
    return _success(body, "removed")


def _require_permission(config: Config) -> None:
    require_admin(config.allow_runtime_lora, "--allow-runtime-lora", web.HTTPForbidden)
    if not config.adapter_slots:
        raise RequestError("This model takes no adapters. Start it with --enable-lora.")


def _success(body: UnloadRequest, verb: str) -> web.Response:
    """The reply has vLLM's wording, which scripts look for."""
    text = f"Success: LoRA adapter '{body.lora_name}' {verb} successfully."
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})
