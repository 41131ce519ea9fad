"""Adds a checkpoint's vision and audio encoders to its spec, as far as they can be loaded."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from aioinfer.checkpoint.files import exists, one_line, read_json
from aioinfer.checkpoint.hub.repo import HubRepo
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.loader import Checkpoint
from aioinfer.loader.media_settings import (
    MediaSettings,
    Processors,
    SettingsError,
    has_pyav,
    video_settings,
    with_settings,
)
from aioinfer.specs.media import MODALITIES, Modality

if TYPE_CHECKING:
    from aioinfer.layers.vision_encoder import VisionSpec
    from aioinfer.models.vision import Vision

log = logging.getLogger(__name__)

T = TypeVar("T")

_NESTED_FILE = "processor_config.json"
_IMAGE_FILE = "preprocessor_config.json"
_VIDEO_FILE = "video_preprocessor_config.json"
_TEXT_ALONE = "Serving text alone, as --language-model-only would. With images: %s"
_NO_AUDIO = "Serving no audio. With audio: %s"


def with_vision(
    config: ModelConfig, checkpoint: Checkpoint, settings: dict[str, Any], repo: HubRepo | None
) -> Checkpoint:
    """`settings` is the content of config.json."""
    from aioinfer.layers.vision_encoder import config_of
    from aioinfer.models.registry import FAMILIES

    spec = checkpoint.spec
    family = FAMILIES[spec.model_type]
    allowed = {x for x in MODALITIES if config.max_items(x) and (x == "image" or has_pyav())}
    if not (family.vision and not spec.encoder and allowed):
        return checkpoint
    encoded = msgspec.json.encode(settings)
    try:
        if repo and not any(map(repo.has, (_NESTED_FILE, _IMAGE_FILE))):
            listed = repo.remembered_files() or repo.list_files()
            repo.fetch([name for name in (_NESTED_FILE, _IMAGE_FILE) if name in listed])
        with _rejecting():
            vision = family.vision(config_of(encoded))
        processors = _processors(vision, allowed, checkpoint.folder, repo)
        if processors == Processors():
            return checkpoint
        with _rejecting():
            described = _describe(vision, encoded, processors, family.tensor_name)
    except (ConfigError, UnavailableError) as error:
        log.warning(_TEXT_ALONE, error)
        return checkpoint
    try:
        flags = MediaSettings(config.mm_processor_kwargs, config.media_io_kwargs)
        processors = with_settings(vision, processors, flags)
    except SettingsError as error:
        raise ConfigError(f"--{error.field.replace('_', '-')} {error}.") from None
    checkpoint.projections.has_audio = processors.audio is not None
    return _with_encoders(checkpoint, described, processors)


def without_vision(checkpoint: Checkpoint) -> Checkpoint:
    return _with_encoders(checkpoint, None, None)


def with_fewer_encoders(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The ways to serve less of a checkpoint: without its audio, and then for text alone."""
    if (spec := checkpoint.spec.vision) is None:
        return []
    fewer = [without_vision(checkpoint)]
    if spec.modules and spec.audio_modules:
        processors = dataclasses.replace(checkpoint.processors, audio=None)
        fewer.insert(0, _with_encoders(checkpoint, spec.without_audio(), processors))
    return fewer


def with_vision_fallback(
    checkpoint: Checkpoint, step: Callable[[Checkpoint], T]
) -> tuple[Checkpoint, T]:
    """Run a step of the start-up. While it fails, run it again with one encoder less."""
    try:
        return checkpoint, step(checkpoint)
    except (ConfigError, UnavailableError) as error:
        if not (fewer := with_fewer_encoders(checkpoint)):
            raise
        served, result = with_vision_fallback(fewer[0], step)
        if served is fewer[0]:
            log.warning(_NO_AUDIO if served.spec.vision else _TEXT_ALONE, error)
        return served, result


def _with_encoders(
    checkpoint: Checkpoint, encoders: "VisionSpec | None", processors: Processors | None
) -> Checkpoint:
    spec = msgspec.structs.replace(checkpoint.spec, vision=encoders)
    return dataclasses.replace(checkpoint, spec=spec, processors=processors)


@contextmanager
def _rejecting(subject: str = "the vision encoder") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' checks raise all kinds
        raise ConfigError(f"transformers rejects {subject}: {one_line(error)}.") from error


def _processors(
    vision: "Vision", allowed: set[Modality], folder: Path, repo: HubRepo | None
) -> Processors:
    """Faulty settings for video or audio lose only that kind."""
    image = video = audio = None
    if "image" in allowed and vision.MODULES:
        stated = _stated(folder, "image_processor") or read_json(folder / _IMAGE_FILE)
        with _rejecting():
            image = _image_processor_class(vision).from_dict(stated)
    if "video" in allowed and vision.video:
        try:
            if repo and _VIDEO_FILE in (repo.remembered_files() or ()):
                repo.fetch([_VIDEO_FILE])
            stated = _stated(folder, "video_processor", _VIDEO_FILE, _IMAGE_FILE)
            video = video_settings(vision.video.Settings, stated)
        except (ConfigError, UnavailableError, ValueError) as error:
            log.warning("Serving no video. Its processor's config: %s", error)
    if "audio" in allowed and vision.hearing:
        try:
            stated = _stated(folder, "feature_extractor")
            with _rejecting("the feature extractor"):
                extractor = getattr(import_module("transformers"), vision.hearing.EXTRACTOR)
                audio = extractor.from_dict(stated)
        except ConfigError as error:
            log.warning(_NO_AUDIO, error)
    return Processors(image, video, audio)


def _stated(folder: Path, key: str, *older_files: str) -> dict[str, Any]:
    """A processor's settings, from the first place where transformers would look for them."""
    nested = read_json(folder / _NESTED_FILE).get(key) if exists(folder / _NESTED_FILE) else None
    if isinstance(nested, dict):
        return nested
    return next((read_json(folder / name) for name in older_files if exists(folder / name)), {})


def _image_processor_class(vision: "Vision") -> Any:
    if not isinstance(vision.PROCESSOR, tuple):
        return vision.PROCESSOR
    # Import the processor's module, since transformers 5.17's top level demands torchvision.
    model, kind = vision.PROCESSOR
    return getattr(import_module(f"transformers.models.{model}.image_processing_pil_{model}"), kind)


def _describe(
    vision: "Vision", settings: bytes, processors: Processors, tensor_name: Callable[[str], str]
) -> "VisionSpec":
    import torch

    from aioinfer.layers.vision_encoder import VisionSpec, without_weights

    has_pixels = processors.image is not None or processors.video is not None
    modules = vision.MODULES if has_pixels else ()
    audio_modules = vision.hearing.MODULES if vision.hearing and processors.audio else ()
    stored = without_weights(vision.config, torch.float32).state_dict()
    tokens, patches = vision.largest
    hidden, intermediate = vision.widths
    return VisionSpec(
        settings=settings,
        modules=modules,
        audio_modules=audio_modules,
        tensors={
            key: (tensor_name(key), tuple(tensor.shape))
            for key, tensor in stored.items()
            if key.partition(".")[0] in (*modules, *audio_modules)
        },
        depth=vision.depth,
        mrope=vision.MROPE,
        whole_images=vision.whole_images,
        max_tokens=tokens,
        values_per_token=patches * (8 * hidden + 3 * intermediate),
        attention_width=hidden * vision.global_layers,
    )
