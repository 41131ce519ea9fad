"""`--lora-modules`, in both of vLLM's forms."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.errors import ConfigError

_FORMS = """Write name=folder, or '{"name": "name", "path": "folder"}'."""


class LoraModule(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    path: str
    """A folder or a Hub name."""
    # vLLM's other keys, which have no effect here.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def parse_lora_modules(given: Any) -> tuple[LoraModule, ...]:
    """`given` lists the adapters, or in Python may map their names to their paths."""
    if isinstance(given, Mapping):
        given = [{"name": name, "path": str(path)} for name, path in given.items()]
    if not isinstance(given, list | tuple):
        raise ConfigError("`lora_modules` is invalid: it must be a dict or a list.")
    modules: dict[str, LoraModule] = {}
    for module in map(_parse_module, given):
        if module.name in modules:
            raise ConfigError(f"--lora-modules has two adapters named {module.name!r}. Rename one.")
        modules[module.name] = module
    return tuple(modules.values())


def _parse_module(value: Any) -> LoraModule:
    try:
        if not isinstance(value, str):
            module = msgspec.convert(value, LoraModule, strict=False)
        elif value.lstrip().startswith("{"):
            module = msgspec.json.decode(value, type=LoraModule, strict=False)
        else:
            name, _, path = value.partition("=")
            module = LoraModule(name, path)
    except (msgspec.DecodeError, ValueError) as error:
        raise ConfigError(f"--lora-modules cannot use {value!r}: {error}. {_FORMS}") from None
    name = module.name.strip()
    path = module.path.strip()
    if not (name and path and name.isprintable()) or "\0" in path:
        raise ConfigError(f"--lora-modules needs a name and a path, and has {value!r}. {_FORMS}")
    return LoraModule(name, path)
