"""A checkpoint's formats, and the written descriptions that the parsers' names stand for.

A new family needs no entry here, since `derivation` finds its formats in its chat template. An
entry serves `--tool-call-parser` or `--reasoning-parser`, and a template that writes no calls. It
also lists what no template shows: the other syntaxes that the family's models fall into.
"""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from aioinfer.text.syntax import (
    PYTHON,
    Blocks,
    Literals,
    ReasoningFormat,
    Tags,
    ToolFormat,
)

Thinking = Literal["may", "inside", "never"]
"""The state at the prompt's end: a thought may open, is already open, or cannot come."""

OWN_FORMAT = "its own"
"""The name of a format that has no written description."""

_WHOLE_MARK = re.compile(r"[<\[｜].*[>\]｜]|\]<.*>\[", re.DOTALL)


@dataclass(frozen=True)
class Formats:
    """The formats of one checkpoint's replies."""

    tools: ToolFormat
    reasoning: ReasoningFormat | None
    turn_end: str = ""
    """What the template writes after a user's message, or "" if that is unknown."""
    answer: tuple[str, str] | None = None
    """An opener and a closer that may stand around the answer, and are left out of it."""
    tokens: frozenset[str] = frozenset()
    """The marks that are single tokens. Spelled in ordinary tokens, such a mark is text."""
    thinks: bool = True
    """False if only a flag names `reasoning`, and neither template nor vocabulary has its marks."""
    blocks: Blocks | None = None
    refusal: str = ""
    """Why requests with tools are refused, if the model writes calls that cannot be read."""

    @property
    def has_channels(self) -> bool:
        """Whether replies are in gpt-oss's Harmony format."""
        return self.tools is HARMONY

    def has_mark(self, token: str) -> bool:
        """Whether a token is part of a mark. Some vocabularies add whitespace as tokens too."""
        return len(token.strip()) > 2 and token in self._all_marks

    def with_tokens(self, added_tokens: Iterable[str]) -> "Formats":
        """Record which added tokens are marks.

        A token that is only a fragment of a mark is left out, since the mark has other spellings.
        """
        whole = filter(_WHOLE_MARK.fullmatch, added_tokens)
        return replace(self, tokens=frozenset(filter(self.has_mark, whole)))

    def after(self, prompt_tail: str) -> "Formats":
        """Return the formats with the kind of thought that the prompt has opened last."""
        if not (self.reasoning and self.reasoning.variants):
            return self
        kinds = (self.reasoning, *self.reasoning.variants)
        return replace(self, reasoning=max(kinds, key=lambda x: prompt_tail.rfind(x.opener)))

    @cached_property
    def _all_marks(self) -> str:
        texts = [*(text for form in self.tools.forms for text in form.texts), *(self.answer or ())]
        for each in (self.reasoning, *self.reasoning.variants) if self.reasoning else ():
            texts += (each.opener, each.closer)
        if self.blocks:
            texts += (self.blocks.opener, self.blocks.closer, self.blocks.ending)
        if self.has_channels:
            texts += (START, END, RETURN)
        return "\0".join(texts)


def _with_variants(form: ToolFormat, *variants: ToolFormat) -> ToolFormat:
    return replace(form, variants=variants)


# Formats with a JSON object for each call.

HERMES = ToolFormat("hermes", "<tool_call>\n{object}\n</tool_call>", separator="\n")
_LLAMA = ToolFormat("llama3_json", "{object}", separator="; ", object_keys=("name", "parameters"))
_MISTRAL = ToolFormat("mistral", "{object}", "[TOOL_CALLS] [{calls}]", ", ")
_GRANITE = ToolFormat("granite", "{object}", "<|tool_call|>[{calls}]", ", ")
_PHI = ToolFormat("phi4_mini_json", "{object}", "<|tool_call|>[{calls}]<|/tool_call|>", ", ")

LLAMA = _with_variants(
    replace(_LLAMA, bare=True, known_names=True, hint="<|python_tag|>"),
    replace(_LLAMA, section="<|python_tag|>{calls}"),
    replace(_LLAMA, section="<|python_start|>{calls}<|python_end|>"),
)
GRANITE = _with_variants(
    _GRANITE, HERMES, replace(_GRANITE, section="[{calls}]", bare=True, known_names=True)
)
XLAM = _with_variants(
    replace(_MISTRAL, name="xlam", section="[{calls}]", bare=True, known_names=True),
    _MISTRAL,
    HERMES,
)
HUNYUAN = ToolFormat("hunyuan_a13b", "{object}", "<tool_calls>[{calls}]</tool_calls>", ", ")
LONGCAT = ToolFormat(
    "longcat", "<longcat_tool_call>\n{object}\n</longcat_tool_call>", separator="\n"
)
GIGACHAT_3 = _with_variants(
    ToolFormat("gigachat3", "<|function_call|>{object}"),
    ToolFormat("gigachat3", "function call<|role_sep|>\n{object}"),
)
PHI_4_MINI = _with_variants(
    replace(_PHI, hint="<|/tool|>"), replace(_PHI, section="functools[{calls}]")
)

# Formats with a name, and then JSON arguments.

_MISTRAL_FORMS = (
    _MISTRAL,
    ToolFormat("mistral", "[TOOL_CALLS]{name}[ARGS]{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{name}{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{object}"),
)
MISTRAL, MISTRAL_ARGS = (
    _with_variants(form, *(other for other in _MISTRAL_FORMS if other is not form))
    for form in _MISTRAL_FORMS[:2]
)
# Without its [CALL_ID], a name and an id would read as one unknown name.
MISTRAL_CALL_ID = _with_variants(
    _MISTRAL_FORMS[2],
    *(replace(x, known_names=True) for x in _MISTRAL_FORMS if x is not _MISTRAL_FORMS[2]),
)
DEEPSEEK_V3 = ToolFormat(
    "deepseek_v3",
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>",
    "\n",
)
DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    DEEPSEEK_V3.section,
)
KIMI = ToolFormat(
    "kimi_k2",
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
    "<|tool_call_end|>",
    "<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
)
FUNCTIONARY = ToolFormat("functionary", "<function={name}>{arguments}</function>")

# gpt-oss writes a series of messages, each with a header that names its channel. The prompt has
# the first START.

START = "<|start|>assistant"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
HARMONY = _with_variants(
    ToolFormat(
        "openai",
        " to=functions.{name}<|channel|>commentary json<|message|>{arguments}<|call|>",
        separator=START,
        hint="<|channel|>analysis",
    ),
    ToolFormat(
        "openai",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>",
    ),
)

# Formats with a name, and then a pair of tags for each argument.

_QWEN_XML = ToolFormat(
    "qwen3_coder",
    "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    separator="\n",
    arguments=Tags("<parameter={key}>\n{value}\n</parameter>\n"),
)
# Qwen3-Coder forgets the opener so often that grammars enforce such calls too.
QWEN_XML = _with_variants(_QWEN_XML, *filter(None, [_QWEN_XML.unopened]), HERMES)
SEED_OSS = ToolFormat(
    "seed_oss",
    "<seed:tool_call>\n<function={name}>\n{arguments}</function>\n</seed:tool_call>",
    separator="\n",
    arguments=Tags("<parameter={key}>{value}</parameter>\n"),
)
GLM_45 = ToolFormat(
    "glm45",
    "<tool_call>{name}\n{arguments}</tool_call>",
    separator="\n",
    arguments=Tags("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
)
GLM_47 = ToolFormat(
    "glm47",
    "<tool_call>{name}{arguments}</tool_call>",
    arguments=Tags("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
)
MINIMAX = ToolFormat(
    "minimax_m2",
    '<invoke name="{name}">\n{arguments}</invoke>\n',
    "<minimax:tool_call>\n{calls}</minimax:tool_call>",
    arguments=Tags('<parameter name="{key}">{value}</parameter>\n'),
)
MINICPM = ToolFormat(
    "minicpm5",
    '<function name="{name}">{arguments}</function>',
    separator="\n",
    arguments=Tags('<param name="{key}">{value}</param>', cdata=True),
)
DEEPSEEK_V4 = ToolFormat(
    "deepseek_v4",
    '<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>\n',
    "<｜DSML｜tool_calls>\n{calls}</｜DSML｜tool_calls>",
    arguments=Tags(
        '<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n'
    ),
)
DEEPSEEK_V32 = replace(
    DEEPSEEK_V4,
    name="deepseek_v32",
    section="<｜DSML｜function_calls>\n{calls}</｜DSML｜function_calls>",
)
DEEPSEEK_V41 = ToolFormat(
    "deepseek_v41",
    '<｜DSML｜ invoke name="{name}">\n{arguments}</｜DSML｜ invoke>\n',
    "<｜DSML｜ calls>\n{calls}</｜DSML｜ calls>",
    arguments=Tags(
        '<｜DSML｜ parameter name="{key}" string="{is_string}">{value}</｜DSML｜ parameter>\n'
    ),
)

# Formats with a name, and then literals that are not JSON.

GEMMA_LITERALS = Literals(
    assign=":", colon=":", comma=",", raw_quote='<|"|>', bare_keys="always", sorts_keys=True
)
GEMMA_4 = ToolFormat(
    "gemma4", "<|tool_call>call:{name}{arguments}<tool_call|>", arguments=GEMMA_LITERALS
)
FUNCTION_GEMMA = ToolFormat(
    "functiongemma",
    "<start_function_call>call:{name}{arguments}<end_function_call>",
    arguments=replace(GEMMA_LITERALS, raw_quote="<escape>"),
)
_PYTHONIC = ToolFormat("pythonic", "{name}{arguments}", "[{calls}]", ", ", PYTHON)
PYTHONIC = _with_variants(
    replace(_PYTHONIC, bare=True, known_names=True, hint="[func_name1("),
    replace(_PYTHONIC, section="<|python_start|>[{calls}]<|python_end|>"),
)
LFM = replace(_PYTHONIC, name="lfm2", section="<|tool_call_start|>[{calls}]<|tool_call_end|>")
OLMO_3 = ToolFormat(
    "olmo3", "{name}{arguments}", "<function_calls>{calls}</function_calls>", "\n", PYTHON
)

TOOL_FORMATS = (
    *(HERMES, QWEN_XML, GLM_45, GLM_47, MISTRAL, MISTRAL_ARGS, MISTRAL_CALL_ID, HARMONY, GEMMA_4),
    *(DEEPSEEK_V31, DEEPSEEK_V3, DEEPSEEK_V4, DEEPSEEK_V32, KIMI, MINIMAX, SEED_OSS, MINICPM),
    *(FUNCTIONARY, GRANITE, PHI_4_MINI, LFM, DEEPSEEK_V41, FUNCTION_GEMMA, OLMO_3, HUNYUAN),
    *(LONGCAT, GIGACHAT_3, LLAMA, PYTHONIC, XLAM),
)
"""The written formats. If two fit a template equally well, the earlier one wins."""

THINK = ReasoningFormat("<think>", "</think>")
MAGISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
SEED_THINK = ReasoningFormat("<seed:think>", "</seed:think>")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
GRANITE_THOUGHT = ReasoningFormat("Here is my thought process:", "Here is my response:")
ANALYSIS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", END)

REASONING_FORMATS = (THINK, MAGISTRAL, SEED_THINK, GEMMA_THOUGHT, GRANITE_THOUGHT)
"""The formats to look for in the source of a template that writes no thought."""
