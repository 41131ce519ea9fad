"""Maps vLLM's names for tool-call and reasoning parsers to our formats."""

import logging
from typing import get_args

from aioinfer.config.model import ModelConfig
from aioinfer.config.parsers import DerivedReasoningParser, DerivedToolParser
from aioinfer.errors import ConfigError
from aioinfer.text import formats
from aioinfer.text.syntax import ReasoningFormat, ToolFormat

log = logging.getLogger(__name__)

_PLAIN_MODES = ("auto", "hf", "slow", "mistral")
"""The tokenizer modes that stand for no code of vLLM's, or that the command line explains."""

# Where a name stands for several formats, the chat template decides, or else the first is taken.
TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    "auto": (),
    "deepseek_v3": (formats.DEEPSEEK_V3,),
    "deepseek_v31": (formats.DEEPSEEK_V31,),
    "deepseek_v32": (formats.DEEPSEEK_V32,),
    "deepseek_v4": (formats.DEEPSEEK_V4,),
    "deepseek_v41": (formats.DEEPSEEK_V41,),
    "ernie45": (formats.HERMES,),
    "functionary": (formats.FUNCTIONARY,),
    "functiongemma": (formats.FUNCTION_GEMMA,),
    "gemma4": (formats.GEMMA_4,),
    "gigachat3": (formats.GIGACHAT_3,),
    "glm45": (formats.GLM_45, formats.GLM_47),
    "glm47": (formats.GLM_47, formats.GLM_45),
    "granite": (formats.GRANITE,),
    "granite4": (formats.HERMES,),
    "granite_toolcall_parser": (formats.QWEN_XML,),
    "hermes": (formats.HERMES,),
    "hf": (),
    "hunyuan_a13b": (formats.HUNYUAN,),
    "kimi_k2": (formats.KIMI,),
    "lfm2": (formats.LFM,),
    "ling3": (formats.GLM_47, formats.GLM_45),
    "llama3_json": (formats.LLAMA,),
    "llama4_json": (formats.LLAMA,),
    "llama4_pythonic": (formats.PYTHONIC,),
    "longcat": (formats.LONGCAT,),
    "mimo": (formats.QWEN_XML,),
    "minicpm5": (formats.MINICPM,),
    "minimax_m2": (formats.MINIMAX,),
    "mistral": (formats.MISTRAL, formats.MISTRAL_ARGS, formats.MISTRAL_CALL_ID),
    "olmo3": (formats.OLMO_3,),
    "openai": (formats.HARMONY,),
    "phi4_mini_json": (formats.PHI_4_MINI,),
    "poolside_v1": (formats.GLM_47, formats.GLM_45),
    "pythonic": (formats.PYTHONIC,),
    "qwen3_coder": (formats.QWEN_XML,),
    "qwen3_json": (formats.HERMES,),
    "qwen3_xml": (formats.QWEN_XML,),
    "qwen4": (formats.QWEN_XML,),
    "ripple": (formats.HERMES,),
    "seed_oss": (formats.SEED_OSS,),
    "step3p5": (formats.QWEN_XML,),
    "step5": (formats.QWEN_XML,),
    "xlam": (formats.XLAM,),
    **dict.fromkeys(get_args(DerivedToolParser), ()),
}
_THINK_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "ernie45", "glm45", "glm47"),
    *("granite_thinking_parser", "holo2", "kimi_k2", "ling3", "mimo", "minicpmv", "minimax_m2"),
    *("minimax_m2_append_think", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "qwen4"),
    *("ripple", "step3", "step3p5", "step5"),
)
REASONING_PARSERS: dict[str, tuple[ReasoningFormat, ...]] = {
    "auto": (),
    "gemma4": (formats.GEMMA_THOUGHT,),
    "granite": (formats.GRANITE_THOUGHT, formats.THINK),
    "hf": (),
    "mistral": (formats.MAGISTRAL,),
    "openai_gptoss": (formats.ANALYSIS,),
    "seed_oss": (formats.SEED_THINK,),
    **dict.fromkeys(_THINK_PARSERS, (formats.THINK,)),
    **dict.fromkeys(get_args(DerivedReasoningParser), ()),
}


def check_derived_names(
    config: ModelConfig, has_template: bool, has_calls: bool, has_thoughts: bool, refusal: str
) -> None:
    """Accept a flag that names vLLM's code for a model, if the template's own format is read."""
    problems = {}
    if config.tokenizer_mode not in _PLAIN_MODES:
        problem = refusal if has_template else "The checkpoint has no chat template that works."
        problems[f"--tokenizer-mode {config.tokenizer_mode}"] = problem
    if config.tool_call_parser in get_args(DerivedToolParser):
        problem = "" if has_calls else refusal or "The chat template writes no tool calls."
        problems[f"--tool-call-parser {config.tool_call_parser}"] = problem
    if config.chosen_reasoning_parser in get_args(DerivedReasoningParser):
        problem = "" if has_thoughts else "The chat template marks no thoughts."
        problems[f"--reasoning-parser {config.chosen_reasoning_parser}"] = problem
    for flag, problem in problems.items():
        if problem:
            raise ConfigError(
                f"{flag} names code of vLLM's, and only a chat template can stand in for that. "
                f"{problem} To serve the model as it is, leave the flag out."
            )
        log.warning("%s names code of vLLM's. The chat template's own format is used.", flag)
