"""A host reads its own copies of the model and the adapters, once it knows them for host 0's."""

from pathlib import Path

from aioinfer.actors import protocol
from aioinfer.actors.hosts import agreement
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.config import Config
from aioinfer.errors import ConfigError
from aioinfer.flags.adapters import named_adapters
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.progress import Progress


class LocalFiles:
    """Making one blocks, on the disk or on the network, as `adapter` does."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        checkpoint = find_checkpoint(config, progress)
        for source in named_adapters(config).values():
            find_adapter(source, config, progress)
        self._folder, self._spec = checkpoint.folder, checkpoint.encoded_spec
        self.max_length = checkpoint.spec.max_length
        self._projections = checkpoint.projections
        self._tensors = find_weights(config, checkpoint, progress)
        self._fingerprint = agreement.weights_fingerprint(self._tensors)

    def model(self, leaders: protocol.Load, arena_fd: int) -> protocol.Load:
        if differing := agreement.spec_differences(leaders.spec, self._spec):
            problem = f"its config differs in {differing}"
        elif leaders.fingerprint != self._fingerprint:
            problem = "its weights differ"
        else:
            return protocol.Load(self._spec, self._tensors, arena_fd)
        raise ConfigError(
            f"{self._folder} is not host 0's checkpoint: {problem}. Give every host the same "
            "files, or the same --revision."
        )

    def adapter(self, leaders: protocol.ReadAdapter) -> protocol.ReadAdapter:
        folder = Path(leaders.adapter.file).parent
        own = read_adapter(folder, self._projections, self._config.max_lora_rank)
        is_same = agreement.fingerprint([own.file]) == leaders.fingerprint
        if not is_same or own.pairs != leaders.adapter.pairs:
            raise ConfigError(f"{folder} holds another adapter than on host 0")
        return protocol.ReadAdapter(leaders.id, own)
