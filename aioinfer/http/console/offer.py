"""The body of /console.json: the models that a client may use. Reading it wakes none of them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

from aioinfer.app.assembly import App, Task
from aioinfer.app.catalog import Catalog, ServedModel, SingleModel
from aioinfer.base.fairness import CLIENT
from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.engine.stats import EngineState
from aioinfer.replicas.health import ModelStatus
from aioinfer.specs.media import Modality


class CacheTier(Struct):
    """One tier of a model's KV cache, over all its replicas."""

    name: Literal["device", "host", "disk"]
    capacity: int
    """In tokens, but in bytes for the disk."""
    cached: float | None
    """The share that holds prefixes for later requests. The disk's is known after a write."""
    in_use: float = 0
    """The share that running requests hold."""
    blocks_read: int = 0
    errors: int = 0


class ModelOffer(Struct, kw_only=True):
    names: list[str]
    """Empty for a key that may use only the model's adapters."""
    adapters: list[str]
    tasks: tuple[Task, ...]
    max_length: int
    max_media: dict[Modality, int]
    status: ModelStatus = "ready"
    problem: str | None = None
    held_requests: int = 0
    devices: list[int] = []
    has_chat_template: bool | None = None
    """None while the model is not loaded."""
    weight_bytes: int = 0
    """What all ranks' weights take while the model is awake, or 0 while it is not loaded."""
    cache_bytes: int = 0
    cache_tiers: list[CacheTier] = []


class Offer(Struct):
    models: list[ModelOffer]
    max_body_bytes: int
    max_audio_bytes: int
    may_change_models: bool


def offer_of(catalog: Catalog) -> Offer:
    config = catalog.config
    is_admin = CLIENT.get().is_admin
    may_change = config.allow_runtime_models if is_admin is None else is_admin
    return Offer(
        [_model_offer(model) for model in catalog.models if model.names_for_client()],
        config.max_body_bytes,
        config.max_audio_bytes,
        may_change and not isinstance(catalog, SingleModel),
    )


def _model_offer(served: ServedModel) -> ModelOffer:
    config = served.config
    names = served.names_for_client()
    offer = ModelOffer(
        names=[name for name in names if name in config.model_names],
        adapters=[name for name in names if name not in config.model_names],
        tasks=served.tasks,
        max_length=served.max_length,
        max_media={kind: config.max_items(kind) for kind in sorted(served.modalities)},
    )
    if served.app is not None:
        _add_loaded(offer, served.app)
    if report := served.report():
        offer.status = report.status
        offer.problem = report.problem if offer.names else None
        offer.held_requests = report.held_requests
        offer.devices = report.devices
    return offer


def _add_loaded(offer: ModelOffer, app: App) -> None:
    if (model := app.model) is None:
        return
    offer.has_chat_template = bool(model.tokenizer.pretrained.chat_template)
    if (status := app.health().status) == "recovering" or status == "failing":
        offer.status = status
    elif model.control.is_paused:
        offer.status = "sleeping"
    states = app.states()
    sizes = [heartbeat.sizes for state in states for heartbeat in state.heartbeats]
    offer.weight_bytes, offer.cache_bytes = map(sum, zip(*sizes, strict=True))
    engines = [state.engine for state in states if state.engine and state.engine.limits.blocks]
    if engines and not model.control.is_sleeping:
        offer.cache_tiers = _cache_tiers(engines, app.config)


def _cache_tiers(engines: Sequence[EngineState], config: Config) -> list[CacheTier]:
    limits = engines[0].limits
    tokens = sum(each.limits.cache_tokens for each in engines)
    stats = [each.stats for each in engines]
    tiers = [
        CacheTier(
            "device",
            tokens,
            fmean(each.kv_cache_idle for each in engines),
            in_use=fmean(each.kv_cache_usage for each in engines),
        )
    ]
    if limits.host_pages:
        host = CacheTier(
            "host",
            tokens * limits.host_pages // limits.blocks,
            fmean(each.host_cache_usage for each in engines),
            blocks_read=sum(each.loaded_blocks for each in stats),
        )
        tiers.append(host)
    if limits.has_disk:
        capacity = int(config.kv_offloading_dir_size * GIB)
        shares = [each.disk_bytes / capacity for each in stats if each.disk_bytes is not None]
        disk = CacheTier(
            "disk",
            capacity,
            max(shares, default=None),
            blocks_read=sum(each.disk_read_blocks for each in stats),
            errors=sum(each.disk_errors for each in stats),
        )
        tiers.append(disk)
    return tiers
