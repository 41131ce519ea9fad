"""`--limit-mm-per-prompt`, with vLLM's keys."""

from typing import Any

from msgspec import Struct

from aioinfer.errors import ConfigError
from aioinfer.specs.media import MODALITIES

_DEFAULT_COUNT = 999


class MultimodalLimits(Struct, frozen=True):
    image: int = _DEFAULT_COUNT
    video: int = _DEFAULT_COUNT
    audio: int = _DEFAULT_COUNT


def parse_limit_mm_per_prompt(stated: dict[str, Any]) -> MultimodalLimits:
    """`{"image": 0}` alone leaves every encoder out, as it does for a model that only sees."""
    counts = {name: _count(stated[name]) for name in MODALITIES if name in stated}
    default = 0 if counts.get("image") == 0 else _DEFAULT_COUNT
    return MultimodalLimits(**dict.fromkeys(MODALITIES, default) | counts)


def _count(stated: Any) -> int:
    count = stated.get("count", _DEFAULT_COUNT) if isinstance(stated, dict) else stated
    if not str(count).isdecimal():
        raise ConfigError(
            "--limit-mm-per-prompt takes a count of images, videos or audio clips, as in "
            '{"image": 4}.'
        )
    return min(int(count), 2**30)
