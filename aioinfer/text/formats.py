"""How each family of models marks its thoughts and its tool calls.

A format is written out as the model writes it, with fields in braces. The parser, the grammars and
the prompts all read these descriptions, so a new family is one more entry here.
"""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

Thinking = Literal["may", "inside", "never"]
"""At the prompt's end: a think block may open, is open, or cannot come."""

CDATA = ("<![CDATA[", "]]>")

MENTION = r"[ \t\n(]`"
"""A mark directly after these two characters starts inline code, so the model only mentions it."""

_FIELD = re.compile(r"\{(calls|object|name|arguments|id|index|key|value|is_string)\}")


@cache
def split_fields(pattern: str) -> tuple[str, ...]:
    """Text at even places, and the names of fields between."""
    return tuple(_FIELD.split(pattern))


@cache
def words_of(text: str) -> tuple[str, ...]:
    """The parts of a pattern's text, between which models vary the whitespace."""
    letter = r"(?:｜ |[^\s<>\]])"  # DeepSeek V4.1 has a space inside its tags' names
    return tuple(re.findall(rf"<?{letter}*[>\]]+|<?{letter}+|<", text))


def fill(pattern: str, **fields: object) -> str:
    return _FIELD.sub(lambda field: str(fields.get(field[1], field[0])), pattern)


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments in JSON, or in a syntax with the same kinds of values."""

    brackets: str = "{}"
    """Around the arguments. Objects inside them always have braces."""
    assign: str = ": "
    colon: str = ": "
    comma: str = ", "
    quotes: str = '"'
    raw_quote: str = ""
    """Stands around a string that has no escapes."""
    constants: tuple[str, str, str] = ("true", "false", "null")
    bare_keys: Literal["never", "outermost", "always"] = "never"
    sorts_keys: bool = False

    def spell(self, value: Any, outermost: bool = True) -> str:
        if isinstance(value, dict):
            opener, closer = tuple(self.brackets if outermost else "{}")
            members = (self.key(k, outermost) + self.spell(value[k], False) for k in value)
            return opener + self.comma.join(members) + closer
        if isinstance(value, list):
            return f"[{self.comma.join(self.spell(item, False) for item in value)}]"
        if value is None or isinstance(value, bool):
            return self.constants[(True, False, None).index(value)]
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        return json.dumps(value, ensure_ascii=False)

    def has_bare_keys(self, outermost: bool) -> bool:
        return self.bare_keys == "always" or (outermost and self.bare_keys == "outermost")

    def key(self, name: str, outermost: bool) -> str:
        """With what joins it to its value."""
        is_bare = self.has_bare_keys(outermost) and re.fullmatch(r"[-\w.$]+", name)
        return (name if is_bare else self.spell(name)) + (self.assign if outermost else self.colon)


@dataclass(frozen=True)
class Tags:
    """Arguments as bare text between tags. The tool's schema says which of it is a string."""

    argument: str
    """Has `{key}` and `{value}`, and perhaps `{is_string}`."""
    cdata: bool = False

    @cached_property
    def opener(self) -> str:
        return split_fields(self.argument)[0]

    @cached_property
    def closer(self) -> str:
        after = split_fields(self.argument)[-1]
        return after.rstrip() or after

    @cached_property
    def bare_closer(self) -> str:
        """The closer without the line break before it, which models may leave out."""
        return self.closer.lstrip() or self.closer

    @cached_property
    def separator(self) -> str:
        """The whitespace after a closer."""
        return split_fields(self.argument)[-1].removeprefix(self.closer)

    @cached_property
    def key_closer(self) -> str:
        return words_of(self.argument.partition("{key}")[2])[0]

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self._spell_one(key, value) for key, value in arguments.items())

    def _spell_one(self, key: str, value: Any) -> str:
        text = value if isinstance(value, str) else JSON.spell(value)
        if self.cdata and isinstance(value, str) and re.search("[<&\n]", value):
            text = value.join(CDATA)
        return fill(self.argument, key=key, value=text, is_string=JSON.spell(type(value) is str))


JSON = Literals()
PYTHON = Literals(
    brackets="()",
    assign="=",
    quotes="\"'",
    constants=("True", "False", "None"),
    bare_keys="outermost",
)
GEMMA_LITERALS = Literals(
    assign=":", colon=":", comma=",", raw_quote='<|"|>', bare_keys="always", sorts_keys=True
)


@dataclass(frozen=True)
class ToolFormat:
    name: str
    """vLLM's name for its parser, where it has one."""
    call: str
    """Has `{name}` and `{arguments}`, or `{object}`: a JSON object that holds both."""
    section: str = "{calls}"
    """Around all of a reply's calls."""
    separator: str = ""
    arguments: Literals | Tags = JSON
    object_keys: tuple[str, str] = ("name", "arguments")
    bare: bool = False
    """No mark announces it, so it counts only at the start of an answer."""
    known_names: bool = False
    """It could be ordinary text, so it counts only with the name of one of the request's tools."""
    variants: tuple["ToolFormat", ...] = ()
    """What else these models write, which is understood too."""
    hint: str = ""
    """Shows in the source of a template that teaches this format, and has none of its marks."""
    origin: "ToolFormat | None" = None
    """Set in an `unopened` form: the format whose opener is missing."""

    @cached_property
    def forms(self) -> tuple["ToolFormat", ...]:
        return (self, *self.variants)

    @cached_property
    def unopened(self) -> "ToolFormat | None":
        """The same calls from a model that forgot their opener."""
        if self.bare or any(form.origin for form in self.forms):
            return None
        form = replace(self, variants=(), known_names=True, origin=self)
        if self.has_section:
            form = replace(form, section=self.section.removeprefix(self.opener).lstrip())
        else:
            form = replace(form, call=self.call.removeprefix(self.opener).lstrip())
        return replace(form, bare=len(form.head) < 2)

    @cached_property
    def head(self) -> str:
        """All that stands before the first call's first field."""
        return split_fields(self.section)[0] + split_fields(self.call)[0]

    @cached_property
    def opener(self) -> str:
        """The mark by which calls are found in text."""
        return "" if self.bare else re.split(r"(?<=[>\]])|\n", self.head)[0]

    @property
    def has_section(self) -> bool:
        """The calls stand together, with no text between them."""
        return self.bare or self.section != "{calls}"

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The marks after the last call's arguments, in order."""
        return words_of(split_fields(self.call)[-1]) + words_of(split_fields(self.section)[-1])

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All that it has besides its fields."""
        patterns = [self.section, self.call]
        match self.arguments:
            case Tags(argument):
                patterns.append(argument)
            case Literals(raw_quote=quote):
                patterns.append(quote)
        return tuple(text for each in patterns for text in split_fields(each)[::2] if text)

    def spell(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Names and arguments, as the model would write them."""
        texts = [
            fill(
                self.call,
                object=JSON.spell(dict(zip(self.object_keys, (name, arguments), strict=True))),
                name=name,
                arguments=self.arguments.spell(arguments),
                id=f"call{index:05}",
                index=index,
            )
            for index, (name, arguments) in enumerate(calls)
        ]
        return fill(self.section, calls=self.separator.join(texts))


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat
    reasoning: ReasoningFormat | None
    turn_end: str = ""
    """What the template writes after a user's words, where that is known."""
    answer: tuple[str, str] | None = None
    """Marks that may stand around the answer, and are no part of it."""
    tokens: frozenset[str] = frozenset()
    """The marks that the vocabulary has as tokens. Spelled in ordinary tokens, these are text."""
    thinks: bool = True
    """False if only a flag names `reasoning`: neither template nor vocabulary has its marks."""

    @property
    def has_channels(self) -> bool:
        return self.tools is HARMONY

    def has_mark(self, token: str) -> bool:
        """Whether a token is part of a mark. Some vocabularies add whitespace as tokens too."""
        return len(token.strip()) > 2 and token in self._all_marks

    def with_tokens(self, added_tokens: Iterable[str]) -> "Formats":
        """A token that is only a fragment of a mark is not the one way to write that mark."""
        whole = (x for x in added_tokens if x.startswith(("<", "[", "｜")) and x[-1] in ">]｜")
        return replace(self, tokens=frozenset(filter(self.has_mark, whole)))

    @cached_property
    def _all_marks(self) -> str:
        texts = [*(text for form in self.tools.forms for text in form.texts), *(self.answer or ())]
        if self.reasoning:
            texts += (self.reasoning.opener, self.reasoning.closer)
        if self.has_channels:
            texts += (START, END, RETURN)
        return "\0".join(texts)


@cache
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _also(form: ToolFormat, *variants: ToolFormat) -> ToolFormat:
    return replace(form, variants=variants)


# A JSON object for each call.

HERMES = ToolFormat("hermes", "<tool_call>\n{object}\n</tool_call>", separator="\n")
_LLAMA = ToolFormat("llama3_json", "{object}", separator="; ", object_keys=("name", "parameters"))
_MISTRAL = ToolFormat("mistral", "{object}", "[TOOL_CALLS] [{calls}]", ", ")
_GRANITE = ToolFormat("granite", "{object}", "<|tool_call|>[{calls}]", ", ")
_PHI = ToolFormat("phi4_mini_json", "{object}", "<|tool_call|>[{calls}]<|/tool_call|>", ", ")

LLAMA = _also(
    replace(_LLAMA, bare=True, known_names=True, hint="<|python_tag|>"),
    replace(_LLAMA, section="<|python_tag|>{calls}"),
    replace(_LLAMA, section="<|python_start|>{calls}<|python_end|>"),
)
GRANITE = _also(
    _GRANITE, HERMES, replace(_GRANITE, section="[{calls}]", bare=True, known_names=True)
)
XLAM = _also(
    replace(_MISTRAL, name="xlam", section="[{calls}]", bare=True, known_names=True),
    _MISTRAL,
    HERMES,
)
HUNYUAN = ToolFormat("hunyuan_a13b", "{object}", "<tool_calls>[{calls}]</tool_calls>", ", ")
LONGCAT = ToolFormat(
    "longcat", "<longcat_tool_call>\n{object}\n</longcat_tool_call>", separator="\n"
)
GIGACHAT_3 = _also(
    ToolFormat("gigachat3", "<|function_call|>{object}"),
    ToolFormat("gigachat3", "function call<|role_sep|>\n{object}"),
)
PHI_4_MINI = _also(replace(_PHI, hint="<|/tool|>"), replace(_PHI, section="functools[{calls}]"))

# A name, and then JSON.

_MISTRAL_FORMS = (
    _MISTRAL,
    ToolFormat("mistral", "[TOOL_CALLS]{name}[ARGS]{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{name}{arguments}"),
    ToolFormat("mistral", "[TOOL_CALLS]{object}"),
)
MISTRAL, MISTRAL_ARGS = (
    _also(form, *(other for other in _MISTRAL_FORMS if other is not form))
    for form in _MISTRAL_FORMS[:2]
)
# Without its [CALL_ID], a name and an id would read as one unknown name.
MISTRAL_CALL_ID = _also(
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

START, CHANNEL, MESSAGE = "<|start|>assistant", "<|channel|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY = _also(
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

# A name, and then a pair of tags for each argument.

_QWEN_XML = ToolFormat(
    "qwen3_coder",
    "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    separator="\n",
    arguments=Tags("<parameter={key}>\n{value}\n</parameter>\n"),
)
# Qwen3-Coder forgets the opener so often that grammars enforce such calls too.
QWEN_XML = _also(_QWEN_XML, *filter(None, [_QWEN_XML.unopened]), HERMES)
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

# A name, and then literals that are not JSON.

GEMMA_4 = ToolFormat(
    "gemma4", "<|tool_call>call:{name}{arguments}<tool_call|>", arguments=GEMMA_LITERALS
)
FUNCTION_GEMMA = ToolFormat(
    "functiongemma",
    "<start_function_call>call:{name}{arguments}<end_function_call>",
    arguments=replace(GEMMA_LITERALS, raw_quote="<escape>"),
)
_PYTHONIC = ToolFormat("pythonic", "{name}{arguments}", "[{calls}]", ", ", PYTHON)
PYTHONIC = _also(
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
"""Of two that fit a template equally well, the earlier is taken."""

THINK = ReasoningFormat("<think>", "</think>")
MAGISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
SEED_THINK = ReasoningFormat("<seed:think>", "</seed:think>")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
GRANITE_THOUGHT = ReasoningFormat("Here is my thought process:", "Here is my response:")
ANALYSIS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", END)

REASONING_FORMATS = (THINK, MAGISTRAL, SEED_THINK, GEMMA_THOUGHT, GRANITE_THOUGHT)
"""Those that a template's source gives away. ANALYSIS goes with HARMONY."""
