"""A PEFT folder's two files, and an adapter once it has been checked against the model."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct, msgpack

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""The files that may hold the weights, in PEFT's order of preference."""


class Projections(dict[str, tuple[int, int]]):
    """The outputs and inputs of each matrix that an adapter may change, by the layers' names."""

    has_vision = False
    """Whether a vision encoder is served, so that an adapter of it would matter."""
    has_audio = False

    def __init__(
        self, shapes: Mapping[str, tuple[int, int]], tensor_name: Callable[[str], str]
    ) -> None:
        super().__init__(shapes)
        self.tensor_name = tensor_name
        """The family's map from a checkpoint's names to its layers' names."""

    def name_of(self, module: str) -> str:
        """The layers' name for a module, as PEFT names it."""
        return self.tensor_name(f"{module}.weight").removesuffix(".weight")


class LowRankPair(Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to a projection. `down` and `up` are keys in the adapter's file."""

    down: str
    up: str
    scale: float


class AdapterSpec(Struct, frozen=True, kw_only=True):
    file: str
    """A .safetensors or a .bin file."""
    sha256: str
    """The file's digest when it was checked. Every rank must find the same."""
    rank: int
    """The highest rank of any pair."""
    pairs: dict[str, LowRankPair]
    """From the name of each adapted matrix to its lora_A and lora_B."""
    on_backbone: bool
    """The adapter was trained on the model without its head, to make embeddings."""

    @property
    def identity(self) -> str:
        """A hash of the adapter's content, which does not depend on where it was loaded from."""
        content = msgpack.encode([self.sha256, self.pairs], order="deterministic")
        return hashlib.sha256(content).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
