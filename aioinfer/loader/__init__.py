"""From a model's name to what the ranks load: its description, and where its tensors are."""

from dataclasses import dataclass, field
from pathlib import Path

from aioinfer.checkpoint.pooling import Pooler
from aioinfer.checkpoint.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    """The same, unless a flag names another tokenizer."""
    spec: ModelSpec
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """Only those that generation_config.json or a flag states, under that file's names."""
    pooler: Pooler = field(default_factory=Pooler)
