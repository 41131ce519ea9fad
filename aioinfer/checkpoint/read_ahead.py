"""Brings weights that are on the disk into the page cache, while torch is still being imported."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from aioinfer.base.progress import Progress
from aioinfer.checkpoint import tensors
from aioinfer.checkpoint.files import expand
from aioinfer.checkpoint.hub.repo import HubRepo
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError

_CHUNK = 64 << 20


def read_ahead(config: ModelConfig, stop: threading.Event) -> None:
    """Read the weights into the page cache. Errors are ignored, as the real load reports them."""
    with suppress(OSError, ValueError, ConfigError), Path(os.devnull).open("wb") as nowhere:
        room = psutil.virtual_memory().available // 2  # more would evict the first files
        for path in _weight_files(config):
            with path.open("rb") as file:
                while room > 0 and not stop.is_set():
                    if not (sent := os.sendfile(nowhere.fileno(), file.fileno(), None, _CHUNK)):
                        break
                    room -= sent


def _weight_files(config: ModelConfig) -> list[Path]:
    if config.load_format == "dummy":
        return []
    folder = expand(config.model)
    if not folder.is_dir():
        folder = HubRepo(config, Progress()).folder
    names = {path.name for path in folder.iterdir() if path.is_file()} - {tensors.SHARD_INDEX}
    return [folder / name for name in tensors.entry_files(config.model, names)]
