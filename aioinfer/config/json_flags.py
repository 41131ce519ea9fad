"""The flags whose JSON has a fixed form."""

from collections.abc import Mapping
from typing import Any

import msgspec


def parse_json_flag(name: str, value: Any) -> Any:
    """Return the value that the field `name` holds. Other fields' values pass unchanged."""
    if name == "lora_modules" and isinstance(value, Mapping):
        return [msgspec.json.encode({"name": n, "path": str(p)}).decode() for n, p in value.items()]
    return value
