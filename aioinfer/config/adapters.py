"""`--lora-modules`, in both of vLLM's forms."""

import msgspec
from msgspec import Struct

from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError

_FORMS = """Write name=folder, or '{"name": "name", "path": "folder"}'."""


class _Module(Struct, forbid_unknown_fields=True):
    name: str
    path: str
    # vLLM's other keys, which change nothing here.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def named_adapters(config: ModelConfig) -> dict[str, str]:
    """From each name to its folder or Hub name."""
    sources: dict[str, str] = {}
    for value in config.lora_modules:
        name, source = _split(value)
        if name in sources:
            raise ConfigError(f"--lora-modules has two adapters named {name!r}. Rename one.")
        if name in config.model_names:
            raise ConfigError(
                f"--lora-modules has an adapter named {name!r}, which is the model's own name. "
                "Rename it."
            )
        sources[name] = source
    return sources


def _split(value: str) -> tuple[str, str]:
    if value.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(value, type=_Module, strict=False)
        except (msgspec.DecodeError, ValueError) as error:
            raise ConfigError(f"--lora-modules cannot use {value!r}: {error}. {_FORMS}") from None
        name, source = module.name, module.path
    else:
        name, _, source = value.partition("=")
    name, source = name.strip(), source.strip()
    if not (name and source and name.isprintable()) or "\0" in source:
        raise ConfigError(f"--lora-modules needs a name and a path, and has {value!r}. {_FORMS}")
    return name, source
