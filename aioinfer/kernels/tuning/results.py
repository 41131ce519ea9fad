"""Stores tuning's winners, in one small file for each card, dtype and shape.

The files are a cache. A file that is missing, stale or damaged is ignored, and the start-up check
vets a winner like any other candidate.
"""

import logging
import os
import tempfile
from functools import cached_property
from pathlib import Path

import msgspec
import torch
import triton
from xxhash import xxh3_128_hexdigest

from aioinfer.config.attention import flash_attn_version
from aioinfer.kernels.candidates.base import Candidates, Settings

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "AIOINFER_TUNING_DIR"
MACHINE_FOLDER = Path("/var/cache/aioinfer-tuning")
"""Where root's results go. A service can read them there, though home folders are hidden."""

_KERNELS = Path(__file__).parents[1]


class Winner(msgspec.Struct, frozen=True):
    card: str
    shape: str
    software: str
    """A digest of our kernels' source and of the libraries' versions."""
    settings: dict[str, str]
    """Empty if the default was the fastest."""
    speedup: float


class Results:
    def __init__(self, card: str) -> None:
        self._card = card
        if configured := os.environ.get(FOLDER_VARIABLE):
            self._folders = [Path(configured)]
        elif os.geteuid() == 0:
            self._folders = [MACHINE_FOLDER]
        else:
            cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
            self._folders = [Path(cache, "aioinfer", "tuning"), MACHINE_FOLDER]

    @property
    def folder(self) -> Path:
        """The folder that this user writes to."""
        return self._folders[0]

    def read(self, candidates: Candidates) -> Winner | None:
        for path in (folder / self._file_name(candidates) for folder in self._folders):
            try:
                winner = msgspec.json.decode(path.read_bytes(), type=Winner)
            except FileNotFoundError:
                continue
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.info("Ignoring the tuning result %s, which cannot be read: %s", path, error)
                continue
            if winner.software != self._software:
                log.info("Ignoring the tuning result %s, which is for other versions", path)
            elif winner.shape == repr(candidates.shape) and candidates.allows(winner.settings):
                return winner
            else:
                log.info("Ignoring the tuning result %s, whose settings do not apply", path)
        return None

    def prepare(self) -> None:
        """Make the folder, or raise the `OSError` that writing would."""
        if not self.folder.is_dir():
            self.folder.mkdir(parents=True)
            self.folder.chmod(0o755)  # whatever the umask, since a service runs as another user
        tempfile.TemporaryFile(dir=self.folder).close()

    def write(self, candidates: Candidates, settings: Settings, speedup: float) -> None:
        """Write atomically, so that a server that starts meanwhile sees the whole file or none."""
        shape = repr(candidates.shape)
        winner = Winner(self._card, shape, self._software, dict(settings), round(speedup, 3))
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as temporary:
            temporary.write(msgspec.json.format(msgspec.json.encode(winner)))
            os.fchmod(temporary.fileno(), 0o644)
        Path(temporary.name).replace(self.folder / self._file_name(candidates))

    def _file_name(self, candidates: Candidates) -> str:
        target = candidates.target
        key = self._card, target.gpu, target.dtype, target.cache_dtype, candidates.shape
        return f"{xxh3_128_hexdigest(repr(key).encode())}.json"

    @cached_property
    def _software(self) -> str:
        patterns = "triton/*.py", "candidates/*.py", "flash_attention.py"
        sources = [path for pattern in patterns for path in _KERNELS.glob(pattern)]
        versions = repr((torch.__version__, triton.__version__, flash_attn_version())).encode()
        return xxh3_128_hexdigest(b"".join([versions, *map(Path.read_bytes, sorted(sources))]))
