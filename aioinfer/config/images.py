"""`--limit-mm-per-prompt`, with vLLM's keys."""

from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError

_MAX_IMAGES = 999


def max_images(config: ModelConfig) -> int:
    """In one request. With none, no tower is loaded."""
    stated = (config.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)
    count = stated.get("count", _MAX_IMAGES) if isinstance(stated, dict) else stated
    if not str(count).isdecimal():
        raise ConfigError('--limit-mm-per-prompt takes a count of images, as in {"image": 4}.')
    return 0 if config.language_model_only else int(count)
