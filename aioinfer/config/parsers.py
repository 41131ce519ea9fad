"""Names of parsers and tokenizer modes, and `--structured-outputs-config`, which can set one."""

from typing import Any, Literal, get_args

from msgspec import Struct

from aioinfer.errors import ConfigError

# These are vLLM's names. text/parser_flags.py maps each name to its formats. A derived name has no
# description there, and stands for the format that the chat template writes.
DerivedParser = Literal[
    "beam", "cohere_command3", "cohere_command4", "ergo", "ernie5", "hy_v3", "hy_v4", "inkling",
    "k2_horizon", "kimi_k3", "minimax_m3", "muse", "muse_glimmer", "musespark", "plamo3", "zaya",
]  # fmt: skip
DerivedToolParser = Literal[
    DerivedParser, "apertus", "dots", "internlm", "nemotron_json", "step3", "zaya_xml"
]
DerivedReasoningParser = Literal[DerivedParser, "hunyuan_a13b", "nano_v3"]
ToolParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41", "ernie45",
    "functionary", "functiongemma", "gemma4", "gigachat3", "glm45", "glm47", "granite", "granite4",
    "granite_toolcall_parser", "hermes", "hf", "hunyuan_a13b", "kimi_k2", "lfm2", "ling3",
    "llama3_json", "llama4_json", "llama4_pythonic", "longcat", "mimo", "minicpm5", "minimax_m2",
    "mistral", "olmo3", "openai", "phi4_mini_json", "poolside_v1", "pythonic", "qwen3_coder",
    "qwen3_json", "qwen3_xml", "qwen4", "ripple", "seed_oss", "step3p5", "step5", "xlam",
    DerivedToolParser,
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "ernie45", "gemma4",
    "glm45", "glm47", "granite", "granite_thinking_parser", "hf", "holo2", "kimi_k2", "ling3",
    "mimo", "minicpmv", "minimax_m2", "minimax_m2_append_think", "mistral", "nemotron_v3", "olmo3",
    "openai_gptoss", "poolside_v1", "qwen3", "qwen4", "ripple", "seed_oss", "step3", "step3p5",
    "step5", DerivedReasoningParser,
]  # fmt: skip
TokenizerMode = Literal[
    "auto", "hf", "slow", "mistral", "alpamayo2_super", "cohere", "deepseek_v32", "deepseek_v4",
    "deepseek_v41", "ergo", "glm5_next", "hy_v4", "inkling", "kimi_k3", "qwen4",
]  # fmt: skip

_FLAG = "--structured-outputs-config"
_IGNORED_KEYS = ("backend", "disable_any_whitespace", "disable_fallback")
_REFUSED_KEYS = {
    "disable_additional_properties": "a schema says so itself, by `additionalProperties: false`",
    "enable_in_reasoning": "constraints begin after the think block",
    "reasoning_parser_plugin": "code written for vLLM cannot be loaded",
}


class StructuredOutputsConfig(Struct, frozen=True):
    reasoning_parser: ReasoningParser = "auto"


def parse_structured_outputs_config(stated: dict[str, Any]) -> StructuredOutputsConfig:
    for key, value in stated.items():
        if key in _REFUSED_KEYS:
            if value:
                raise ConfigError(f"{_FLAG} cannot set {key}: {_REFUSED_KEYS[key]}. Remove it.")
        elif key not in (*_IGNORED_KEYS, "reasoning_parser"):
            raise ConfigError(
                f"{_FLAG} has no key {key!r}. It takes reasoning_parser, "
                f"{', '.join(_IGNORED_KEYS)}."
            )
    name: Any = stated.get("reasoning_parser") or "auto"
    if name not in get_args(ReasoningParser):
        raise ConfigError(
            f"{_FLAG} has the reasoning_parser {name!r}, and it must be one of "
            f"{', '.join(get_args(ReasoningParser))}."
        )
    return StructuredOutputsConfig(name)
