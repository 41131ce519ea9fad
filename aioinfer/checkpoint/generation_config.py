"""What a checkpoint says about sampling, and about where a reply ends."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from aioinfer.config import Count
from aioinfer.errors import ConfigError

T = TypeVar("T")


class _Ending(Struct):
    eos_token_id: int | list[int] | None = None


class _Sampling(Struct, omit_defaults=True):
    """Like vLLM, this takes no notice of `do_sample`."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**30)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    max_new_tokens: Count | None = None


def eos_token_ids(settings: dict[str, Any], path: Path, vocab_size: int) -> frozenset[int]:
    """Leaves out ids that cannot be drawn, such as the -1 that stands for none."""
    stated = _convert(settings, _Ending, path).eos_token_id
    tokens = [stated] if isinstance(stated, int) else stated or []
    return frozenset(token for token in tokens if 0 <= token < vocab_size)


def sampling_defaults(settings: dict[str, Any], path: Path) -> dict[str, float]:
    defaults: dict[str, float] = msgspec.to_builtins(_convert(settings, _Sampling, path))
    return defaults


def _convert(settings: dict[str, Any], kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(settings, kind, strict=False)  # 40.0 and "40" can only mean 40
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} has a bad value: {error}. Fix or remove it.") from error
