"""A follower's own copies of the model and the adapters, which must equal the leader's."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from aioinfer.actors import protocol
from aioinfer.actors.commands import ReadAdapter
from aioinfer.actors.hosts import agreement
from aioinfer.actors.hosts.placement import leading_host
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.checkpoint.identity import identify_weights, weights_fingerprint
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.loader.vision import with_fewer_encoders, with_vision_fallback


class LocalFiles:
    """The constructor and `adapter` block, on the disk or on the network."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._leader = f"host {leading_host(config, config.node_rank)}"
        checkpoint = find_checkpoint(config, progress)
        for source in config.adapter_sources.values():
            find_adapter(source, config, progress)
        self._folder = checkpoint.folder
        self._projections = checkpoint.projections
        find = partial(find_weights, config, progress=progress)
        checkpoint, tensors = with_vision_fallback(checkpoint, find)
        self._loads = [_load_of(checkpoint, tensors)]
        for reduced in with_fewer_encoders(checkpoint):  # the leader may have left encoders out
            self._loads.append(_load_of(reduced, find(reduced)))

    def model(self, leaders: protocol.Load, arena_fd: int) -> protocol.Load:
        own = next((each for each in self._loads if each.spec == leaders.spec), self._loads[0])
        if differing := agreement.spec_differences(leaders.spec, own.spec):
            problem = f"its config differs in {differing}"
        elif leaders.fingerprint != own.fingerprint:
            problem = "its weights differ"
        else:
            return replace(leaders, tensors=own.tensors, files=own.files, arena_fd=arena_fd)
        raise ConfigError(
            f"{self._folder} is not {self._leader}'s checkpoint: {problem}. Give every host the "
            "same files, or the same --revision."
        )

    def adapter(self, leaders: ReadAdapter) -> ReadAdapter:
        folder = Path(leaders.adapter.file).parent
        own = read_adapter(folder, self._projections, self._config.max_lora_rank)
        if own.identity != leaders.adapter.identity:
            raise ConfigError(f"{folder} holds another adapter than on {self._leader}")
        return ReadAdapter(leaders.id, own)


def _load_of(checkpoint: Checkpoint, tensors: TensorIndex | None) -> protocol.Load:
    files = identify_weights(tensors)
    fingerprint = weights_fingerprint(tensors)
    return protocol.Load(checkpoint.encoded_spec, tensors, -1, fingerprint, files=files)
