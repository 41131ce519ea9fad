"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.app import Model
from aioinfer.http.exchange import Exchange

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$(?!\n)"


class UnloadRequest(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256, pattern=_PRINTABLE)]


class LoadRequest(UnloadRequest, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=_PRINTABLE)]
    load_inplace: bool | None = None


async def load(exchange: Exchange, model: Model, body: LoadRequest) -> web.Response:
    _require_permission(model)
    await model.adapter_changes.load(body.lora_name, body.lora_path, bool(body.load_inplace))
    return _success(body, "added")


async def unload(exchange: Exchange, model: Model, body: UnloadRequest) -> web.Response:
    _require_permission(model)
    await model.adapter_changes.unload(body.lora_name)
    return _success(body, "removed")


def _require_permission(model: Model) -> None:
    if not model.config.allow_runtime_lora:
        raise web.HTTPForbidden(text="Adapters can be changed only with --allow-runtime-lora.")


def _success(body: UnloadRequest, verb: str) -> web.Response:
    """In the words that scripts written for vLLM look for."""
    text = f"Success: LoRA adapter '{body.lora_name}' {verb} successfully."
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})
