"""A PEFT folder's two files, and an adapter once it has been checked against the model."""

from msgspec import Struct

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
    stamp: tuple[int, int]
    """Its size and `st_mtime_ns` when it was checked."""
    rank: int
    """The highest of its pairs'."""
    pairs: dict[str, LowRankPair]
    """By the names of the stored matrices that they change."""
    on_backbone: bool
    """It was trained on the model without its head, to embed."""
