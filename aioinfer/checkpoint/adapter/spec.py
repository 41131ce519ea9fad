"""A PEFT folder's two files, and an adapter once it has been checked against the model."""

import hashlib
from pathlib import Path

from msgspec import Struct, msgpack

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""In PEFT's order of preference."""


class LowRankPair(Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to a projection. The two are keys in the adapter's file."""

    down: str
    up: str
    scale: float


class AdapterSpec(Struct, frozen=True, kw_only=True):
    file: str
    """A .safetensors or a .bin file."""
    sha256: str
    """The file's digest when it was checked. Every rank must find the same."""
    rank: int
    """The highest of its pairs'."""
    pairs: dict[str, LowRankPair]
    """By the names of the stored matrices that they change."""
    on_backbone: bool
    """It was trained on the model without its head, to embed."""

    @property
    def identity(self) -> str:
        """Equal for adapters that compute the same, wherever and whenever they were loaded."""
        content = msgpack.encode([self.sha256, self.pairs], order="deterministic")
        return hashlib.sha256(content).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
