"""The table of the routes that --server-dev-mode turns on."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from aiohttp import web

from aioinfer.config.server import Config
from aioinfer.http.access import require_admin
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.routes import Route
from aioinfer.http.training import control, server_info, tokens, weights

_TRANSFER_PATHS = (
    "/shutdown_weight_transfer_engine",
    "/start_weight_update",
    "/start_draft_weight_update",
    "/finish_weight_update",
)


def training_routes(config: Config) -> list[Route]:
    """The routes are there even while they are off, so that their 404 can name the flag."""
    routes = [
        _get("/server_info", "The settings.", server_info.server_info, server_info.ServerInfo),
        _get(
            "/get_world_size", "The number of ranks.", server_info.world_size, server_info.WorldSize
        ),
        _post("/pause", "Stop the steps. Takes `mode` and `clear_cache`.", control.pause),
        _get("/is_paused", "Whether steps are stopped.", control.is_paused, control.IsPaused),
        _post("/resume", "Go on after a pause.", control.resume),
        _post(
            "/abort_requests",
            "End some requests, or all, with the tokens that they have.",
            control.abort_requests,
            control.Aborted,
            control.AbortRequest,
        ),
        _post(
            "/sleep", "Free the device. Takes `level` and `mode`.", control.sleep, control.Asleep
        ),
        _post("/release_kv_cache_memory", "Free all but the weights.", control.release_kv_cache),
        Route(
            "GET",
            "/is_sleeping",
            "Whether the model is asleep or paused.",
            control.is_sleeping,
            "catalog",
            control.IsSleeping,
        ),
        _post("/wake_up", "Wake the model. Takes `tags`.", control.wake_up, control.Awake),
        replace(
            _post(
                "/reset_encoder_cache",
                "Forget the encoded images, video and audio.",
                control.reset_encoder_cache,
                "text/plain",
            ),
            aliases=("/reset_mm_cache",),
        ),
        _post(
            "/update_weights",
            "Load new weights from a folder under --weights-root, or keep the old ones.",
            weights.update_weights,
            weights.Updated,
            weights.UpdateRequest,
        ),
        _post(
            "/update_weight_version",
            "Give the weights another label.",
            weights.set_version,
            weights.VersionSet,
            weights.VersionRequest,
        ),
        _get("/weight_info", "The label of the weights.", weights.weight_info, weights.WeightInfo),
        replace(
            _post(
                "/init_weight_transfer_engine",
                "Always a 400: vLLM's NCCL transfer is not supported.",
                weights.refuse_transfer,
                "application/json",
            ),
            aliases=_TRANSFER_PATHS,
        ),
        Route(
            "POST",
            "/inference/v1/generate",
            "Continue token ids, and return token ids.",
            tokens.generate,
            "model",
            tokens.TokensReply,
            tokens.TokensRequest,
            chunk=tokens.TokensReply,
            task="generate",
        ),
    ]
    if not config.server_dev_mode:  # a route that is off reads no body, and wakes no model
        return [replace(route, handler=_refuse, needs="key") for route in routes]
    guard = partial(require_admin, has_flag=True, flag="--server-dev-mode")
    return [replace(route, guard=guard) for route in routes]


def _get(path: str, summary: str, handler: Any, reply: Any) -> Route:
    return Route("GET", path, summary, handler, "model", reply)


def _post(
    path: str, summary: str, handler: Any, reply: Any = control.Outcome, body: Any = None
) -> Route:
    return Route("POST", path, summary, handler, "model", reply, body, is_queued=False)


async def _refuse(_: Exchange) -> NoReturn:
    """Even an administrator needs the flag, since one call can stop every client's requests."""
    raise web.HTTPNotFound(
        text="This route is off. Start the server with --server-dev-mode, or with "
        "VLLM_SERVER_DEV_MODE=1."
    )
