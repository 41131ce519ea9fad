"""Finds a checkpoint in two steps, so that a model is refused before its weights are fetched.

Both steps block, on the disk or on the network.
"""

import logging
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from aioinfer.checkpoint import generation_config, tensors
from aioinfer.checkpoint.files import expand, read_json, read_start
from aioinfer.checkpoint.hub import HubRepo
from aioinfer.checkpoint.model_config import read_spec
from aioinfer.checkpoint.spec import ModelSpec, TensorIndex
from aioinfer.config import Config
from aioinfer.errors import AioinferError, ConfigError
from aioinfer.progress import Progress

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SMALL_FILES = (
    _CONFIG,
    _GENERATION,
    _TOKENIZER_CONFIG,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "tekken.json", "*.tiktoken")
"""tokenizer.json replaces these, except for a checkpoint's own tokenizer code."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """Holds the tokenizer's files, if the checkpoint has any."""
    spec: ModelSpec
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """Only those that generation_config.json states, under its names."""


def find_checkpoint(config: Config, progress: Progress) -> Checkpoint:
    """Everything but the weights."""
    folder = _local_folder(config.model) or _fetch_small_files(config, progress)
    names = _names_in(folder)
    if _CONFIG not in names:
        raise _no_config(str(folder), names)
    settings = read_json(folder / _CONFIG)
    generation = read_json(folder / _GENERATION) if _GENERATION in names else {}
    spec = read_spec(settings, folder / _CONFIG)
    progress.tick()
    return Checkpoint(
        folder=folder,
        spec=spec,
        eos_token_ids=generation_config.eos_token_ids(settings, folder / _CONFIG, spec.vocab_size)
        | generation_config.eos_token_ids(generation, folder / _GENERATION, spec.vocab_size),
        sampling_defaults=generation_config.sampling_defaults(generation, folder / _GENERATION),
    )


def find_weights(config: Config, checkpoint: Checkpoint, progress: Progress) -> TensorIndex | None:
    """Where every tensor is, checked against the spec. None stands for random weights."""
    if config.load_format == "dummy":
        return None
    folder = checkpoint.folder
    names = _names_in(folder)
    repo = None if _local_folder(config.model) else HubRepo(config, progress, commit=folder.name)
    if repo and not (repo.has(tensors.SINGLE_FILE) or repo.has(tensors.SHARD_INDEX)):
        names = repo.remembered_files() or list(repo.list_files())
    files = tensors.entry_files(config.model, names)
    if repo:
        repo.fetch(files)
    if files == [tensors.SHARD_INDEX]:
        files = tensors.needed_shards(folder / tensors.SHARD_INDEX, checkpoint.spec)
        if repo:
            repo.fetch(files)
    index = tensors.index_tensors(folder, files, checkpoint.spec)
    progress.tick()
    return index


def _local_folder(model: str) -> Path | None:
    """None if `model` is to be looked for on the Hub."""
    path = expand(model)
    if model and os.access(path, os.F_OK):
        if not path.is_dir():
            raise ConfigError(f"{model} is a file. Name the folder that holds {_CONFIG}.")
        return path
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise ConfigError(
            f"There is no folder {model!r} that this user can reach, and it is not a Hub name, "
            "which has the form owner/model."
        ) from None
    return None


def _fetch_small_files(config: Config, progress: Progress) -> Path:
    repo = HubRepo(config, progress)
    names = repo.remembered_files()
    if names is None:
        # Whatever is in the cache, another program put there.
        has_vocabulary = any(map(repo.has, ("tokenizer.json", "tokenizer.model", "merges.txt")))
        usable = repo.has(_CONFIG) and (has_vocabulary or config.load_format == "dummy")
        if usable and has_vocabulary and _looks_whole(repo, config):
            return repo.folder
        try:
            names = list(repo.list_files())
        except AioinferError:
            if not usable:
                raise
            log.warning("Using %s as it is: the Hub cannot say if files are missing.", repo.folder)
            return repo.folder
    if _CONFIG not in names:
        raise _no_config(config.model, names)
    patterns = list(_SMALL_FILES)
    if config.trust_remote_code and any(name.endswith(".py") for name in names):
        patterns += ["*.py", *_OLDER_VOCABULARIES]
    elif "tokenizer.json" not in names:
        patterns += _OLDER_VOCABULARIES
    repo.fetch([name for name in names if any(_matches(name, pattern) for pattern in patterns)])
    return repo.folder


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) and name.count("/") == pattern.count("/")


def _looks_whole(repo: HubRepo, config: Config) -> bool:
    if not (repo.has(_GENERATION) and repo.has(_TOKENIZER_CONFIG)):
        return False
    own_code = b'"auto_map"' in read_start(repo.folder / _TOKENIZER_CONFIG)
    return not (own_code and config.trust_remote_code) or any(repo.folder.glob("*.py"))


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}.") from error


def _no_config(model: str, names: list[str]) -> ConfigError:
    if "snapshots" in names:
        hint = "It is a folder of the Hub's cache: name one of its snapshots, or the model itself."
    elif "adapter_config.json" in names:
        hint = "It is an adapter: name the model that it was trained on."
    else:
        hint = "Name a checkpoint in transformers' format."
    return ConfigError(f"{model} has no {_CONFIG}. {hint}")
