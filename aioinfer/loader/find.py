"""Finds a checkpoint in two steps, so that a model is refused before its weights are fetched.

Both steps block, on the disk or on the network. Both import torch, but this module does not.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from aioinfer.base.progress import Progress
from aioinfer.checkpoint import generation_config
from aioinfer.checkpoint.adapter.spec import Projections
from aioinfer.checkpoint.files import (
    CONFIG_FILE,
    QUANT_CONFIG_FILE,
    exists,
    expand,
    no_config,
    read_json,
)
from aioinfer.checkpoint.hub.repo import HubRepo, is_hub_name
from aioinfer.checkpoint.hub.small_files import fetch_small_files
from aioinfer.checkpoint.tensors import DRAFTER, TensorIndex
from aioinfer.config.model import AnyConfig, ModelConfig
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint
from aioinfer.loader.speech import check_encoder_decoder_flags, with_whisper_settings
from aioinfer.loader.vision import with_vision

if TYPE_CHECKING:
    from aioinfer.models.network import ModelSpec


def find_checkpoint(config: ModelConfig, progress: Progress) -> Checkpoint:
    """Find and check all of a checkpoint but its weights."""
    from aioinfer.loader.drafter import with_draft_cost, with_drafter
    from aioinfer.loader.model_config import with_overrides, with_quantization
    from aioinfer.loader.model_impl import choose_spec
    from aioinfer.loader.purpose import settle_purpose
    from aioinfer.models.registry import FAMILIES, manifest_of
    from aioinfer.quantization import modelopt, stated_in

    other = _other_tokenizer(config)
    local = _local_folder(config.model)
    folder = local or fetch_small_files(config, progress, tokenizer=other is None)
    names = _names_in(folder)
    if CONFIG_FILE not in names:
        raise no_config(str(folder), names)
    settings = with_overrides(read_json(folder / CONFIG_FILE), config.hf_overrides or {})
    if family := FAMILIES.get(str(settings.get("model_type"))):
        settings = family.in_transformers_layout(settings)
    source = f"{folder / CONFIG_FILE}{' with --hf-overrides' if config.hf_overrides else ''}"
    spec = choose_spec(config, settings, source)
    if spec.encoder_tokens:
        check_encoder_decoder_flags(config)
    spec, pooler = settle_purpose(config, spec, settings, folder, source)
    flag = config.speculative_config
    drafter = _find_drafter(config, flag, spec, progress) if flag and flag.model else None
    drafter_spec = drafter[1] if drafter else None
    if flag and flag.method != "ngram":
        spec = with_drafter(config, flag, spec, settings, drafter_spec)
    if QUANT_CONFIG_FILE in names and stated_in(settings) is None:
        stated = modelopt.from_sidecar(read_json(sidecar := folder / QUANT_CONFIG_FILE))
        spec = with_quantization(
            spec, {"quantization_config": stated}, config.quantization, str(sidecar)
        )
    else:
        spec = with_quantization(spec, settings, config.quantization, source)
    if spec.drafter is not None:
        spec = with_draft_cost(spec, drafter_spec)
    path = folder / generation_config.FILE
    generation = read_json(path) if generation_config.FILE in names else {}
    progress.tick()
    checkpoint = Checkpoint(
        folder=folder,
        spec=spec,
        projections=Projections(manifest_of(spec).adaptable, FAMILIES[spec.model_type].tensor_name),
        pooler=pooler,
        eos_token_ids=generation_config.eos_token_ids(settings, source, spec.vocab_size)
        | generation_config.eos_token_ids(generation, path, spec.vocab_size),
        sampling_defaults=generation_config.sampling_defaults(config, generation, path),
        tokenizer_folder=folder if other is None else _find_tokenizer(other, progress),
        drafter=drafter,
    )
    if spec.encoder_tokens:
        checkpoint = with_whisper_settings(checkpoint, generation or settings)
    repo = None if local else HubRepo(config, progress, commit=folder.name)
    checkpoint = with_vision(config, checkpoint, settings, repo)
    checkpoint.projections.has_vision = checkpoint.spec.vision is not None
    return checkpoint


def pinned(config: AnyConfig, checkpoint: Checkpoint) -> AnyConfig:
    """Return `config` with revisions pinned to this checkpoint's commits, in case branches move."""
    config = msgspec.structs.replace(config, language_model_only=checkpoint.spec.vision is None)
    if (other := _other_tokenizer(config)) and not _local_folder(other.model):
        config = msgspec.structs.replace(
            config, tokenizer_revision=checkpoint.tokenizer_folder.name
        )
    flag = config.speculative_config
    if flag and checkpoint.drafter and not _local_folder(_drafter_config(config, flag).model):
        flag = msgspec.structs.replace(flag, revision=checkpoint.drafter[0].name)
        config = msgspec.structs.replace(config, speculative_config=flag)
    if _local_folder(config.model):
        return config
    return msgspec.structs.replace(config, revision=checkpoint.folder.name)


def check_fit(
    config: ModelConfig, checkpoint: Checkpoint, memory: Sequence[int], on_gpu: bool
) -> str:
    """Describe how the model fits in each rank's `memory`, or raise a ConfigError if it cannot."""
    from aioinfer.loader.fit import Fit

    return Fit(config, checkpoint.spec, memory, on_gpu).check()


def find_weights(
    config: ModelConfig, checkpoint: Checkpoint, progress: Progress
) -> TensorIndex | None:
    """Locate every tensor, and check it against the spec. Return None for random weights."""
    if config.load_format == "dummy":
        return None
    index = _index_of(config, checkpoint.folder, checkpoint.spec, progress)
    if checkpoint.drafter and (flag := config.speculative_config):
        own = _index_of(_drafter_config(config, flag), *checkpoint.drafter, progress)
        index |= {DRAFTER + name: stored for name, stored in own.items()}
    return index


def _index_of(
    config: ModelConfig, folder: Path, spec: "ModelSpec", progress: Progress
) -> TensorIndex:
    from aioinfer.loader.weight_files import index_weights

    repo = None if _local_folder(config.model) else HubRepo(config, progress, commit=folder.name)
    index = index_weights(config.model, folder, _names_in(folder), spec, repo)
    progress.tick()
    return index


def _drafter_config(config: ModelConfig, flag: SpeculativeConfig) -> ModelConfig:
    """Return `config` with the drafter as its model."""
    return msgspec.structs.replace(config, model=flag.model, revision=flag.revision)


def _find_drafter(
    config: ModelConfig, flag: SpeculativeConfig, target: "ModelSpec", progress: Progress
) -> "tuple[Path, ModelSpec]":
    from aioinfer.loader.drafter import read_drafter_spec

    config = _drafter_config(config, flag)
    try:
        folder = _local_folder(config.model) or fetch_small_files(config, progress, tokenizer=False)
        if CONFIG_FILE not in (names := _names_in(folder)):
            raise no_config(str(folder), names)
    except ConfigError as error:
        raise ConfigError(f"The drafter cannot be found. {error}") from error
    source = folder / CONFIG_FILE
    return folder, read_drafter_spec(flag, read_json(source), str(source), target)


def _other_tokenizer(config: ModelConfig) -> ModelConfig | None:
    """Return `config` with the tokenizer as its model, or None if it is the model's own."""
    name = config.tokenizer or config.model
    revision = config.tokenizer_revision or (config.revision if name == config.model else None)
    other = msgspec.structs.replace(config, model=name, revision=revision)
    return None if other == config else other


def _find_tokenizer(config: ModelConfig, progress: Progress) -> Path:
    try:
        folder = _local_folder(config.model, holding="the tokenizer's files")
        return folder or fetch_small_files(config, progress, model=False)
    except ConfigError as error:
        reason = str(error).replace("--revision", "--tokenizer-revision")
        raise ConfigError(f"The tokenizer cannot be found. {reason}") from error


def _local_folder(model: str, holding: str = CONFIG_FILE) -> Path | None:
    """Return the folder that `model` names, or None if it is a Hub name."""
    path = expand(model)
    if model and exists(path):
        if not path.is_dir():
            raise ConfigError(f"{model} is a file. Name the folder that holds {holding}.")
        return path
    if not is_hub_name(model):
        raise ConfigError(
            f"There is no folder {model!r} that this user can reach, and it is not a Hub name, "
            "which has the form owner/model."
        )
    return None


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}.") from error
