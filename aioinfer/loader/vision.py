"""Adds a checkpoint's vision encoder to its spec. If that cannot be loaded, only text is served."""

import dataclasses
import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from aioinfer.checkpoint.files import exists, one_line, read_json
from aioinfer.checkpoint.hub.repo import HubRepo
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.loader import Checkpoint
from aioinfer.loader.image_settings import with_settings

if TYPE_CHECKING:
    from aioinfer.models.network import ModelSpec
    from aioinfer.models.vision import Vision

log = logging.getLogger(__name__)

T = TypeVar("T")

_FILES = ("processor_config.json", "preprocessor_config.json")


def with_vision(
    config: ModelConfig, checkpoint: Checkpoint, settings: dict[str, Any], repo: HubRepo | None
) -> Checkpoint:
    """`settings` is the content of config.json."""
    from aioinfer.models.registry import FAMILIES

    spec = checkpoint.spec
    if not (FAMILIES[spec.model_type].vision and not spec.encoder and config.max_images):
        return checkpoint
    try:
        if repo and not any(map(repo.has, _FILES)):
            listed = repo.remembered_files() or repo.list_files()
            repo.fetch([name for name in _FILES if name in listed])
        spec, vision, processor = _describe(spec, settings, _processor_settings(checkpoint.folder))
    except (ConfigError, UnavailableError) as error:
        _warn(error)
        return checkpoint
    if config.mm_processor_kwargs:
        try:
            processor = with_settings(vision, processor, config.mm_processor_kwargs)
        except ValueError as error:
            raise ConfigError(f"--mm-processor-kwargs {error}.") from None
    return dataclasses.replace(checkpoint, spec=spec, image_processor=processor)


def without_vision(checkpoint: Checkpoint) -> Checkpoint:
    spec = msgspec.structs.replace(checkpoint.spec, vision=None)
    return dataclasses.replace(checkpoint, spec=spec, image_processor=None)


def with_vision_fallback(
    checkpoint: Checkpoint, step: Callable[[Checkpoint], T]
) -> tuple[Checkpoint, T]:
    """Run a step of the start-up. If it fails, run it again without the vision encoder."""
    try:
        return checkpoint, step(checkpoint)
    except (ConfigError, UnavailableError) as error:
        if checkpoint.spec.vision is None:
            raise
        text_only = without_vision(checkpoint)
        result = step(text_only)
        _warn(error)
        return text_only, result


def _warn(error: Exception) -> None:
    log.warning("Serving text alone, as --language-model-only would. With images: %s", error)


def _processor_settings(folder: Path) -> dict[str, Any]:
    newer, older = (folder / name for name in _FILES)
    nested = read_json(newer).get("image_processor") if exists(newer) else None
    return nested if isinstance(nested, dict) else read_json(older)


def _processor_class(vision: "Vision") -> Any:
    if not isinstance(vision.PROCESSOR, tuple):
        return vision.PROCESSOR
    # Import the processor's module, since transformers 5.17's top level demands torchvision.
    model, kind = vision.PROCESSOR
    return getattr(import_module(f"transformers.models.{model}.image_processing_pil_{model}"), kind)


def _describe(
    spec: "ModelSpec", settings: dict[str, Any], stated: dict[str, Any]
) -> tuple["ModelSpec", "Vision", Any]:
    import torch

    from aioinfer.layers.vision_encoder import VisionSpec, config_of, without_weights
    from aioinfer.models.registry import FAMILIES

    family = FAMILIES[spec.model_type]
    encoded = msgspec.json.encode(settings)
    assert family.vision is not None
    try:
        vision = family.vision(config := config_of(encoded))
        stored = without_weights(config, torch.float32).state_dict()
        processor = _processor_class(vision).from_dict(stated)
        tokens, patches = vision.largest
        hidden, intermediate = vision.widths
    except Exception as error:  # transformers' checks raise all kinds
        raise ConfigError(f"transformers rejects the vision encoder: {one_line(error)}.") from error
    described = VisionSpec(
        settings=encoded,
        modules=vision.MODULES,
        tensors={
            key: (family.tensor_name(key), tuple(tensor.shape))
            for key, tensor in stored.items()
            if key.partition(".")[0] in vision.MODULES
        },
        depth=vision.depth,
        mrope=vision.MROPE,
        whole_images=vision.whole_images,
        max_tokens=tokens,
        values_per_token=patches * (8 * hidden + 3 * intermediate),
        attention_width=hidden * vision.global_layers,
    )
    return msgspec.structs.replace(spec, vision=described), vision, processor
