"""What vLLM's names for parsers stand for, and its `--structured-outputs-config`."""

from aioinfer.config import Config
from aioinfer.errors import ConfigError
from aioinfer.text.formats import (
    HERMES,
    LLAMA,
    MAGISTRAL,
    MISTRAL,
    QWEN_XML,
    THINK,
    ReasoningFormat,
    ToolFormat,
)

TOOL_PARSERS: dict[str, ToolFormat | None] = {
    "auto": None,
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "mistral": MISTRAL,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
}
REASONING_PARSERS: dict[str, ReasoningFormat | None] = {
    "auto": None,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "mistral": MAGISTRAL,
    "qwen3": THINK,
}

_FLAG = "--structured-outputs-config"
_HARMLESS = ("backend", "disable_any_whitespace", "disable_fallback")
_REFUSED = {
    "disable_additional_properties": "a schema says so itself, by `additionalProperties: false`",
    "enable_in_reasoning": "constraints begin after the think block",
    "reasoning_parser_plugin": "code written for vLLM cannot be loaded",
}


def named_reasoning(config: Config) -> ReasoningFormat | None:
    """None leaves the choice to the chat template. As in vLLM, the flag wins over the JSON."""
    stated = config.structured_outputs_config or {}
    for key, value in stated.items():
        if key in _REFUSED:
            if value:
                raise ConfigError(f"{_FLAG} cannot set {key}: {_REFUSED[key]}. Remove it.")
        elif key not in (*_HARMLESS, "reasoning_parser"):
            raise ConfigError(
                f"{_FLAG} has no key {key!r}. It takes reasoning_parser, {', '.join(_HARMLESS)}."
            )
    if (name := str(stated.get("reasoning_parser") or "auto")) not in REASONING_PARSERS:
        raise ConfigError(
            f"{_FLAG} has the reasoning_parser {name!r}, and it must be one of "
            f"{', '.join(REASONING_PARSERS)}."
        )
    return REASONING_PARSERS[config.reasoning_parser] or REASONING_PARSERS[name]
