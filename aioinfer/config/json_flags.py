"""The flags whose JSON has a fixed form. Each is parsed into a struct when a config is made.

A parser raises ConfigError for a bad value. Flags such as `--hf-overrides`, whose keys depend on
the model, stay dicts.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from aioinfer.config.adapters import parse_lora_modules
from aioinfer.config.images import parse_limit_mm_per_prompt
from aioinfer.config.kv_transfer import parse_kv_transfer_config
from aioinfer.config.parsers import parse_structured_outputs_config
from aioinfer.config.pooler import parse_pooler_config
from aioinfer.config.speculation import parse_speculative_config
from aioinfer.errors import ConfigError

_OBJECT_PARSERS: dict[str, Callable[[dict[str, Any]], Struct]] = {
    "kv_transfer_config": parse_kv_transfer_config,
    "limit_mm_per_prompt": parse_limit_mm_per_prompt,
    "pooler_config": parse_pooler_config,
    "speculative_config": parse_speculative_config,
    "structured_outputs_config": parse_structured_outputs_config,
}
JSON_FLAGS = ("lora_modules", *_OBJECT_PARSERS)


def parse_json_flag(name: str, value: Any) -> Any:
    """Return what the config's field `name` holds for `value`.

    A value that is already parsed, or that belongs to another field, is returned unchanged.
    """
    if name == "lora_modules":
        return parse_lora_modules(value)
    if name not in _OBJECT_PARSERS or isinstance(value, Struct | None):
        return value
    if not isinstance(value, dict):
        raise ConfigError(f"`{name}` is invalid: it must be a dict, not {type(value).__name__}.")
    stated = {key: each for key, each in value.items() if each is not None}
    return _OBJECT_PARSERS[name](stated) if stated else None
