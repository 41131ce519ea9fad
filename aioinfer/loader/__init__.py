"""From a model's name to what the ranks load: its description, and where its tensors are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from aioinfer.checkpoint.pooling import Pooler

if TYPE_CHECKING:  # or this would import torch
    from aioinfer.models.network import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    """The same, unless a flag names another tokenizer."""
    spec: "ModelSpec"
    projections: dict[str, tuple[int, int]]
    """The outputs and inputs of each matrix that an adapter may change."""
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """Only those that generation_config.json or a flag states, under that file's names."""
    pooler: Pooler = field(default_factory=Pooler)
    image_processor: Any = None
    """transformers', if the spec has a tower."""
    drafter: "tuple[Path, ModelSpec] | None" = None
    """Its folder and spec, if it is a checkpoint of its own."""

    @property
    def encoded_spec(self) -> bytes:
        """For a rank to decode as its family's own kind, once it has imported the families."""
        return msgspec.msgpack.encode(self.spec, order="deterministic")
