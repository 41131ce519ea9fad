"""From a model's name to what the ranks load: its description, and where its tensors are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from aioinfer.checkpoint.adapter.spec import Projections
from aioinfer.checkpoint.pooling import Pooler

if TYPE_CHECKING:  # importing these at run time would import torch
    from aioinfer.models.network import ModelSpec


class WhisperSettings(msgspec.Struct, frozen=True):
    """The keys of Whisper's generation_config.json that are used."""

    is_multilingual: bool
    suppress_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    """The same as `folder`, unless --tokenizer names another."""
    spec: "ModelSpec"
    projections: Projections
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """The defaults that generation_config.json or a flag states, under that file's names."""
    pooler: Pooler = field(default_factory=Pooler)
    processors: Any = None
    """The `Processors` of the media that is served, if the spec has an encoder for any."""
    whisper: WhisperSettings | None = None
    drafter: "tuple[Path, ModelSpec] | None" = None
    """The drafter's folder and spec, if the drafter is a checkpoint of its own."""

    @property
    def encoded_spec(self) -> bytes:
        """The spec as msgpack, which a rank decodes once it has imported the model families."""
        return msgspec.msgpack.encode(self.spec, order="deterministic")
