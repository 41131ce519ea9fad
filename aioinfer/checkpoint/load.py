"""Finds a checkpoint in two steps, so that a model is refused before its weights are fetched.

Both steps block, on the disk or on the network.
"""

import logging
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import msgspec
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from aioinfer.checkpoint import generation_config, sentence_files, tensors
from aioinfer.checkpoint.files import exists, expand, read_json, read_start
from aioinfer.checkpoint.hub import HubRepo
from aioinfer.checkpoint.model_config import read_spec, with_overrides
from aioinfer.checkpoint.pooling import Pooler
from aioinfer.checkpoint.purpose import settle_purpose
from aioinfer.checkpoint.quantization import with_quantization
from aioinfer.checkpoint.spec import ModelSpec, TensorIndex
from aioinfer.config import Config
from aioinfer.errors import AioinferError, ConfigError
from aioinfer.progress import Progress

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_GENERATION = generation_config.FILE
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (
    _CONFIG,  # whose model_type decides the tokenizer's class
    _TOKENIZER_CONFIG,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_VOCABULARIES = ("tokenizer.model", "merges.txt", "vocab.txt", "sentencepiece.bpe.model")
_OLDER_VOCABULARIES = (*_VOCABULARIES, "vocab.json", "tekken.json", "*.tiktoken")
"""tokenizer.json replaces these, except for a checkpoint's own tokenizer code."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    """The same, unless a flag names another tokenizer."""
    spec: ModelSpec
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """Only those that generation_config.json or a flag states, under that file's names."""
    pooler: Pooler = field(default_factory=Pooler)


def find_checkpoint(config: Config, progress: Progress) -> Checkpoint:
    """Everything but the weights."""
    other = _other_tokenizer(config)
    folder = _local_folder(config.model) or _fetch(config, progress, tokenizer=other is None)
    names = _names_in(folder)
    if _CONFIG not in names:
        raise _no_config(str(folder), names)
    settings = with_overrides(read_json(folder / _CONFIG), config.hf_overrides or {})
    source = f"{folder / _CONFIG}{' with --hf-overrides' if config.hf_overrides else ''}"
    spec, pooler = settle_purpose(config, read_spec(settings, source), settings, folder, source)
    spec = with_quantization(spec, settings, config.quantization, source)
    path = folder / _GENERATION
    generation = read_json(path) if _GENERATION in names else {}
    progress.tick()
    return Checkpoint(
        folder=folder,
        spec=spec,
        pooler=pooler,
        eos_token_ids=generation_config.eos_token_ids(settings, source, spec.vocab_size)
        | generation_config.eos_token_ids(generation, path, spec.vocab_size),
        sampling_defaults=generation_config.sampling_defaults(config, generation, path),
        tokenizer_folder=folder if other is None else _find_tokenizer(other, progress),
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


def _other_tokenizer(config: Config) -> Config | None:
    """The settings with the tokenizer in the model's place, if it comes from somewhere else."""
    name = config.tokenizer or config.model
    revision = config.tokenizer_revision or (config.revision if name == config.model else None)
    other = msgspec.structs.replace(config, model=name, revision=revision)
    return None if other == config else other


def _find_tokenizer(config: Config, progress: Progress) -> Path:
    try:
        folder = _local_folder(config.model, holding="the tokenizer's files")
        return folder or _fetch(config, progress, model=False)
    except ConfigError as error:
        reason = str(error).replace("--revision", "--tokenizer-revision")
        raise ConfigError(f"The tokenizer cannot be found. {reason}") from error


def _local_folder(model: str, holding: str = _CONFIG) -> Path | None:
    """None if `model` is to be looked for on the Hub."""
    path = expand(model)
    if model and exists(path):
        if not path.is_dir():
            raise ConfigError(f"{model} is a file. Name the folder that holds {holding}.")
        return path
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise ConfigError(
            f"There is no folder {model!r} that this user can reach, and it is not a Hub name, "
            "which has the form owner/model."
        ) from None
    return None


def _fetch(config: Config, progress: Progress, model: bool = True, tokenizer: bool = True) -> Path:
    """The small files of a model, of a tokenizer, or of both."""
    repo = HubRepo(config, progress)
    names = repo.remembered_files()
    if names is None:
        # Whatever is in the cache, another program put there.
        has_vocabulary = any(map(repo.has, ("tokenizer.json", *_VOCABULARIES)))
        needs_vocabulary = tokenizer and not (model and config.load_format == "dummy")
        usable = (repo.has(_CONFIG) or not model) and (has_vocabulary or not needs_vocabulary)
        whole_tokenizer = has_vocabulary and _looks_whole(repo, config)
        if usable and (not model or _has_settings(repo)) and (whole_tokenizer or not tokenizer):
            return repo.folder
        try:
            names = list(repo.list_files())
        except AioinferError:
            if not usable:
                raise
            log.warning("Using %s as it is: the Hub cannot say if files are missing.", repo.folder)
            return repo.folder
    if model and _CONFIG not in names:
        raise _no_config(config.model, names)
    patterns = [_CONFIG, _GENERATION, *sentence_files.FILES] if model else []
    if tokenizer:
        patterns += _tokenizer_patterns(config, names)
    repo.fetch([name for name in names if any(_matches(name, pattern) for pattern in patterns)])
    if model:
        repo.fetch([name for name in sentence_files.module_configs(repo.folder) if name in names])
    return repo.folder


def _has_settings(repo: HubRepo) -> bool:
    """Whether the cache has what a chat model, or else an embedder, keeps beside its config."""
    if repo.has(sentence_files.MODULES):
        needed = sentence_files.module_configs(repo.folder)
        return all(map(repo.has, [*needed, sentence_files.BACKBONE]))
    return repo.has(_GENERATION) and b"ForCausalLM" in read_start(repo.folder / _CONFIG)


def _tokenizer_patterns(config: Config, names: list[str]) -> tuple[str, ...]:
    if config.trust_remote_code and any(name.endswith(".py") for name in names):
        return (*_TOKENIZER_FILES, *_OLDER_VOCABULARIES, "*.py")
    return _TOKENIZER_FILES + (() if "tokenizer.json" in names else _OLDER_VOCABULARIES)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) and name.count("/") == pattern.count("/")


def _looks_whole(repo: HubRepo, config: Config) -> bool:
    if not repo.has(_TOKENIZER_CONFIG):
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
