"""Fetches all of a checkpoint but its weights, and asks the Hub nothing if the cache has it."""

import logging
from fnmatch import fnmatch
from pathlib import Path

from aioinfer.base.progress import Progress
from aioinfer.checkpoint import generation_config, sentence_files
from aioinfer.checkpoint.files import (
    CONFIG_FILE,
    QUANT_CONFIG_FILE,
    VOCABULARIES,
    no_config,
    read_json,
    read_start,
)
from aioinfer.checkpoint.hub.repo import HubRepo
from aioinfer.config.model import ModelConfig
from aioinfer.errors import AioinferError

log = logging.getLogger(__name__)

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (
    CONFIG_FILE,  # its model_type decides the tokenizer's class
    _TOKENIZER_CONFIG,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_OLDER_VOCABULARIES = (*VOCABULARIES, "merges.txt", "*.tiktoken")
"""These files are needed only without a tokenizer.json, or by a checkpoint's own tokenizer code."""


def fetch_small_files(
    config: ModelConfig, progress: Progress, model: bool = True, tokenizer: bool = True
) -> Path:
    """Fetch the config files of a model, of a tokenizer, or of both, and return their folder."""
    repo = HubRepo(config, progress)
    names = repo.remembered_files()
    if names is None:
        # With no listing of ours, another program filled the cache. vocab.json needs merges.txt.
        has_vocabulary = any(map(repo.has, {*VOCABULARIES, "merges.txt"} - {"vocab.json"}))
        needs_vocabulary = tokenizer and not (model and config.load_format == "dummy")
        usable = (repo.has(CONFIG_FILE) or not model) and (has_vocabulary or not needs_vocabulary)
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
    if model and CONFIG_FILE not in names:
        raise no_config(config.model, names)
    patterns = [CONFIG_FILE, generation_config.FILE, *sentence_files.FILES] if model else []
    if tokenizer:
        patterns += _tokenizer_patterns(config, names)
    repo.fetch([name for name in names if any(_matches(name, pattern) for pattern in patterns)])
    if model:
        repo.fetch([name for name in sentence_files.module_files(repo.folder) if name in names])
        if QUANT_CONFIG_FILE in names and not _names_quantization(repo):
            repo.fetch([QUANT_CONFIG_FILE])
    return repo.folder


def _names_quantization(repo: HubRepo) -> bool:
    return bool(read_json(repo.folder / CONFIG_FILE).get("quantization_config"))


def _has_settings(repo: HubRepo) -> bool:
    """Whether the cache has what a chat model, or else an embedder, keeps beside its config."""
    if repo.has(sentence_files.MODULES):
        needed = sentence_files.module_files(repo.folder)
        return all(map(repo.has, [*needed, sentence_files.BACKBONE]))
    return repo.has(generation_config.FILE) and b"ForCausalLM" in read_start(
        repo.folder / CONFIG_FILE
    )


def _tokenizer_patterns(config: ModelConfig, names: list[str]) -> tuple[str, ...]:
    if config.trust_remote_code and any(name.endswith(".py") for name in names):
        return (*_TOKENIZER_FILES, *_OLDER_VOCABULARIES, "*.py")
    return _TOKENIZER_FILES + (() if "tokenizer.json" in names else _OLDER_VOCABULARIES)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) and name.count("/") == pattern.count("/")


def _looks_whole(repo: HubRepo, config: ModelConfig) -> bool:
    if not repo.has(_TOKENIZER_CONFIG):
        return False
    own_code = b'"auto_map"' in read_start(repo.folder / _TOKENIZER_CONFIG)
    return not (own_code and config.trust_remote_code) or any(repo.folder.glob("*.py"))
