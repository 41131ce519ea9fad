"""Finds an adapter that the server starts with, here or on the Hub."""

from pathlib import Path

import msgspec

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.spec import CONFIG_FILE, WEIGHT_FILES
from aioinfer.checkpoint.files import exists, expand, is_inside
from aioinfer.checkpoint.hub.repo import HubRepo, is_hub_name
from aioinfer.config.model import ModelConfig
from aioinfer.errors import AioinferError, ConfigError


def find_adapter(source: str, config: ModelConfig, progress: Progress) -> Path:
    """Return the folder `source`, or download `owner/name[/folder]` from the Hub. This blocks."""
    path = expand(source)
    if exists(path):
        return path
    parts = source.removesuffix("/").split("/")
    name = "/".join(parts[:2])
    inner = "".join(f"{part}/" for part in parts[2:])
    if len(parts) < 2 or not (is_hub_name(name) and is_inside(inner)):
        raise ConfigError(
            f"There is no adapter at {path}, and {source!r} is not a Hub name, which has the form "
            "owner/name."
        )
    repo = HubRepo(msgspec.structs.replace(config, model=name, revision=None), progress)
    try:
        _fetch(repo, name, inner)
    except AioinferError as error:
        raise type(error)(
            f"There is no adapter at {path}, so the Hub was asked. {error}"
        ) from error
    return repo.folder / inner


def _fetch(repo: HubRepo, name: str, inner: str) -> None:
    settings = inner + CONFIG_FILE
    weights = [inner + file for file in WEIGHT_FILES]
    if repo.has(settings) and any(map(repo.has, weights)):
        return
    names = repo.remembered_files() or repo.list_files()
    if settings not in names:
        others = [each for each in names if f"/{each}".endswith(f"/{CONFIG_FILE}")]
        hint = f" Did you mean {Path(name, others[0]).parent}?" if others else ""
        raise ConfigError(f"{name} has no {settings}.{hint}")
    if not (present := [each for each in weights if each in names]):
        raise ConfigError(f"{name} has neither {' nor '.join(weights)}.")
    repo.fetch([settings, present[0]])
