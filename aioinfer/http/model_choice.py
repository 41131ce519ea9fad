"""Finds the model that a request with a body names."""

from typing import Any

from aiohttp import web
from msgspec import Raw

from aioinfer.app.assembly import Task
from aioinfer.app.catalog import Catalog, ServedModel
from aioinfer.http.core.body import decode
from aioinfer.http.models import UnloadRequest

_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


async def choose_model(
    catalog: Catalog, request: web.Request, body: Any, task: Task | None
) -> ServedModel:
    """The body's `model` decides, or else the query's."""
    if isinstance(body, UnloadRequest):
        return body.choose_model(catalog)
    if isinstance(body, dict):  # /invocations leaves the values undecoded
        stated = await decode(bytes(body.get("model", Raw(b"null"))), object)
        name = request.headers.get(_ADAPTER_HEADER) or (stated if isinstance(stated, str) else None)
    else:
        name = getattr(body, "model", None)
    return catalog.find(name or request.query.get("model"), task)
