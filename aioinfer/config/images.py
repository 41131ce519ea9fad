"""`--limit-mm-per-prompt`, with vLLM's keys."""

from typing import Any

from msgspec import Struct

from aioinfer.errors import ConfigError

_DEFAULT_MAX_IMAGES = 999


class MultimodalLimits(Struct, frozen=True):
    image: int = _DEFAULT_MAX_IMAGES


def parse_limit_mm_per_prompt(stated: dict[str, Any]) -> MultimodalLimits:
    """The limits for video and audio are ignored, since no request may hold either."""
    count = stated.get("image", _DEFAULT_MAX_IMAGES)
    if isinstance(count, dict):
        count = count.get("count", _DEFAULT_MAX_IMAGES)
    if not str(count).isdecimal():
        raise ConfigError('--limit-mm-per-prompt takes a count of images, as in {"image": 4}.')
    return MultimodalLimits(image=min(int(count), 2**30))
