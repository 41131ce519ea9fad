"""The routes that update a model's weights, and that read and set their version."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Any, NoReturn

from aiohttp import web
from msgspec import Meta, Struct

from aioinfer.api.options import served_name
from aioinfer.app.assembly import Model
from aioinfer.checkpoint.files import expand
from aioinfer.errors import RequestError
from aioinfer.http.core.exchange import Exchange, json_response

Version = Annotated[str, Meta(min_length=1, max_length=256)]


class UpdateRequest(Struct, kw_only=True):
    model: str | None = None
    weight_dir: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    weight_version: Version | None = None
    update_info: Any = None


class VersionRequest(Struct):
    new_version: Version
    model: str | None = None


class Updated(Struct, kw_only=True):
    message: str = "Weights updated"
    weight_version: str


class VersionSet(Struct, kw_only=True):
    success: bool = True
    new_version: str


class WeightInfo(Struct):
    weight_version: str


async def update_weights(exchange: Exchange, model: Model, body: UpdateRequest) -> web.Response:
    served_name(model, body.model)
    if body.update_info is not None:
        await refuse_transfer(exchange, model)
    if body.weight_dir is None:
        raise RequestError("`weight_dir` is required.", "weight_dir")
    if (root := model.config.weights_root) is None:
        raise web.HTTPForbidden(text="Weights can be updated only from under a --weights-root.")
    folder = await asyncio.to_thread(_locate, root, body.weight_dir)
    version = await model.control.update_weights(folder, body.weight_version)
    return json_response(Updated(weight_version=version))


async def refuse_transfer(_: Exchange, model: Model) -> NoReturn:
    raise RequestError(
        "vLLM's NCCL weight transfer is not supported: it pickles values, and needs the vllm "
        "package in the trainer. Save the weights to a folder and send its path to "
        "/update_weights as `weight_dir`, or train a LoRA adapter.",
        code="unsupported_parameter",
    )


async def set_version(_: Exchange, model: Model, body: VersionRequest) -> web.Response:
    served_name(model, body.model)
    await model.control.set_weight_version(body.new_version)
    return json_response(VersionSet(new_version=body.new_version))


async def weight_info(_: Exchange, model: Model) -> web.Response:
    return json_response(WeightInfo(model.control.weight_version))


def _locate(weights_root: str, weight_dir: str) -> Path:
    """Resolve links now, so that a link such as `latest` may move once the update is done."""
    if not weight_dir.isprintable():
        raise RequestError("`weight_dir` has a character that is not printable.", "weight_dir")
    root = Path(os.path.realpath(expand(weights_root)))

    def resolved(place: Path) -> Path:
        if not (real := Path(os.path.realpath(place))).is_relative_to(root):
            raise RequestError(f"{place} leads out of {root} (--weights-root).", "weight_dir")
        return real

    folder = resolved(root / weight_dir)
    seen = {folder}
    for parent, folders, files in os.walk(folder, followlinks=True):
        for name in files:
            resolved(Path(parent, name))
        unseen = {real: x for x in folders if (real := resolved(Path(parent, x))) not in seen}
        seen.update(unseen)
        folders[:] = unseen.values()  # links may form a cycle
    return folder
