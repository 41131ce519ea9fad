"""Decides which of a checkpoint's files hold the model, and fetches no others."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from aioinfer.checkpoint.hub.repo import HubRepo
from aioinfer.checkpoint.tensors import (
    SHARD_INDEX,
    SINGLE_FILE,
    TensorIndex,
    entry_files,
    read_header,
    read_weight_map,
)
from aioinfer.errors import AioinferError
from aioinfer.loader.index import index_tensors, needed_shards
from aioinfer.models.network import ModelSpec

# Quantizers drop these modules, so publishers add them as files, which no index may list.
_MTP_FILE = re.compile(r"(model[-_])?mtp[-\w]*\.safetensors")
_VISION_FILE = re.compile(r"(model[-_])?(visual|vision)[-\w]*\.safetensors")


def index_weights(
    model: str, folder: Path, names: Collection[str], spec: ModelSpec, repo: HubRepo | None
) -> TensorIndex:
    """`names` lists the files that `folder` has now. A `repo` may have more."""
    fetch = repo.fetch if repo else lambda _: None
    if repo:
        names = _listing(repo, names)
    files = entry_files(model, names)
    fetch(files)
    weight_map: dict[str, str] = {}
    if files == [SHARD_INDEX]:
        weight_map = read_weight_map(folder / SHARD_INDEX)
        if SINGLE_FILE in names and SINGLE_FILE not in weight_map.values():
            # Saving a model as one file leaves the index of its earlier shards behind.
            weight_map = {}
            files = [SINGLE_FILE]
            fetch(files)
    added = _added_files({*names} - {*files, *weight_map.values()}, spec)
    if files != [SHARD_INDEX] and not added:
        return index_tensors(folder, files, spec)
    listing = folder / files[0]
    weight_map = _keys_in(folder, added, fetch) | (
        weight_map if files == [SHARD_INDEX] else _keys_in(folder, files, fetch)
    )
    shards = needed_shards(weight_map, listing, spec)
    fetch(shards)
    return index_tensors(folder, shards, spec, weight_map)


def _listing(repo: HubRepo, cached: Collection[str]) -> Collection[str]:
    """A repository's files. The Hub is not needed if the cache has a whole checkpoint."""
    names = repo.remembered_files()
    if SINGLE_FILE not in cached and SHARD_INDEX not in cached:
        return names or repo.list_files()
    try:
        repo.fetch({SHARD_INDEX}.intersection(names or ()))
    except AioinferError:
        return cached
    return names or cached


def _added_files(names: Collection[str], spec: ModelSpec) -> list[str]:
    patterns = [_VISION_FILE] if spec.vision else []
    if spec.drafter and spec.drafter.method == "mtp":
        patterns.append(_MTP_FILE)
    return sorted(name for name in names if any(each.fullmatch(name) for each in patterns))


def _keys_in(
    folder: Path, files: list[str], fetch: Callable[[Collection[str]], None]
) -> dict[str, str]:
    fetch(files)
    return {entry.key: file for file in files for entry in read_header(folder / file)}
