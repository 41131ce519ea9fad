"""Turns a trainer's folder or tensors into an `Update` that every rank has accepted."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

from msgspec.structs import replace

from aioinfer.actors.commands import CheckUpdate
from aioinfer.checkpoint.update import Update
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.replicas.commands import call_every_rank
from aioinfer.replicas.core import Loaded
from aioinfer.replicas.replica import Replica

if TYPE_CHECKING:
    from torch import Tensor

    from aioinfer.loader.staging import StagedTensors

NamedTensors = Union[Mapping[str, "Tensor"], Iterable[tuple[str, "Tensor"]], "StagedTensors"]


@dataclass
class NewWeights:
    update: Update
    staged: "StagedTensors | None"
    """Keeps `update.staged_files` open."""
    update_heads: Callable[[], None]
    """Overwrites the small heads that rank 0 keeps outside the ranks."""


class LastUpdate(NamedTuple):
    """The folder that a model was last updated from. This record outlives the model's ranks."""

    folder: Path
    stamps: frozenset[str]
    version: str
    num_updates: int


async def check_everywhere(
    config: Config, loaded: Loaded, replicas: Collection[Replica], weights: Path | NamedTensors
) -> NewWeights:
    """Raise a ConfigError unless all ranks find the same weights, and those fit the model."""
    new = await asyncio.to_thread(_gather, config, loaded, weights)
    checks = await call_every_rank(replicas, CheckUpdate(new.update))
    if problem := next((check.problem for check in checks if check.problem), None):
        raise ConfigError(problem)
    if len({check.fingerprint for check in checks}) > 1:
        raise ConfigError(f"{weights} is not the same on every host.")
    new.update = replace(new.update, stamps=frozenset(check.stamp for check in checks))
    return new


def _gather(config: Config, loaded: Loaded, weights: Path | NamedTensors) -> NewWeights:
    from aioinfer.loader.heads import read_heads
    from aioinfer.loader.staging import StagedTensors, check_tensor
    from aioinfer.loader.update import check_config

    staged = None
    is_one_rank = config.world_size * config.data_parallel_size == 1
    if isinstance(weights, Path):
        check_config(config, loaded.checkpoint.spec, weights)
        update = Update(str(weights), needs_fingerprint=config.nnodes > 1)
    elif config.nnodes > 1:
        raise ConfigError("Tensors reach only this host. Save them to a folder that all have.")
    elif isinstance(weights, Mapping) and is_one_rank:
        for name, tensor in weights.items():
            check_tensor(name, tensor)
        update = Update(tensors=weights)
    else:
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        staged = pairs if isinstance(pairs, StagedTensors) else StagedTensors(pairs)
        update = Update(staged_files=tuple(staged.files))
    heads = read_heads(loaded.checkpoint, loaded.tokenizer.backend, loaded.answers, update)
    return NewWeights(update, staged, heads)
