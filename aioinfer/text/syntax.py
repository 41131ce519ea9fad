"""The terms in which a syntax for tool calls or reasoning is described. `formats` has the entries.

A pattern is text as the model writes it, with fields such as `{name}` in braces.
"""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

CDATA = ("<![CDATA[", "]]>")

MENTION = r"[ \t\n(]`"
"""Two characters that open inline code. A mark right after them is only mentioned, and is text."""

_FIELD = re.compile(r"\{(calls|object|name|arguments|id|index|key|value|is_string)\}")


@cache
def split_fields(pattern: str) -> tuple[str, ...]:
    """Split a pattern into literal text, at even indices, and field names, at odd ones."""
    return tuple(_FIELD.split(pattern))


@cache
def words_of(text: str) -> tuple[str, ...]:
    """Split a pattern's literal text into words, between which models vary the whitespace."""
    letter = r"(?:｜ |[^\s<>\]])"  # DeepSeek V4.1 has a space inside its tags' names
    return tuple(re.findall(rf"<?{letter}*[>\]]+|<?{letter}+|<", text))


def fill(pattern: str, **fields: object) -> str:
    """Replace the given fields of a pattern by their values."""
    return _FIELD.sub(lambda field: str(fields.get(field[1], field[0])), pattern)


@dataclass(frozen=True, kw_only=True)
class Literals:
    """A syntax for arguments: JSON, or one with the same kinds of values, such as Python's."""

    brackets: str = "{}"
    """The brackets around the arguments. Nested objects always have braces."""
    assign: str = ": "
    """What joins an argument's name to its value. Nested objects use `colon`."""
    colon: str = ": "
    comma: str = ", "
    quotes: str = '"'
    raw_quote: str = ""
    """The mark on both sides of a string that has no escapes, if the syntax has one."""
    constants: tuple[str, str, str] = ("true", "false", "null")
    bare_keys: Literal["never", "outermost", "always"] = "never"
    """Which keys are written without quotes."""
    sorts_keys: bool = False

    def spell(self, value: Any, outermost: bool = True) -> str:
        """Write a value in this syntax. `outermost` says that it is a call's arguments."""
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
        """Write a key, and the `assign` or `colon` after it."""
        is_bare = self.has_bare_keys(outermost) and re.fullmatch(r"[-\w.$]+", name)
        return (name if is_bare else self.spell(name)) + (self.assign if outermost else self.colon)


@dataclass(frozen=True)
class Tags:
    """A syntax for arguments as bare text between tags. The tool's schema gives their types."""

    argument: str
    """The pattern of one argument, with `{key}`, `{value}` and perhaps `{is_string}`."""
    cdata: bool = False
    """Whether a string with special characters is wrapped in CDATA."""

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
        """The first word after the key."""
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


@dataclass(frozen=True)
class ToolFormat:
    """One syntax for tool calls, as patterns with fields in braces."""

    name: str
    """The name of vLLM's parser for this format, where vLLM has one."""
    call: str
    """The pattern of one call, with `{name}` and `{arguments}`, or a JSON `{object}` of both."""
    section: str = "{calls}"
    """The pattern around all of a reply's calls."""
    separator: str = ""
    """The text between two calls."""
    arguments: Literals | Tags = JSON
    object_keys: tuple[str, str] = ("name", "arguments")
    """The keys of the name and the arguments in `{object}`."""
    bare: bool = False
    """The format has no opener, so a call counts only at the start of an answer."""
    known_names: bool = False
    """A call could be ordinary text, so it counts only if it names one of the request's tools."""
    variants: tuple["ToolFormat", ...] = ()
    """Other syntaxes that the same models write, which the parser accepts too."""
    hint: str = ""
    """A string that identifies this format in a template's source, if none of its marks does."""
    origin: "ToolFormat | None" = None
    """For an `unopened` form, the format whose opener it lacks."""

    @cached_property
    def forms(self) -> tuple["ToolFormat", ...]:
        return (self, *self.variants)

    @cached_property
    def unopened(self) -> "ToolFormat | None":
        """The form of these calls when the model forgets their opener."""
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
        """The literal text before the first call's first field."""
        return split_fields(self.section)[0] + split_fields(self.call)[0]

    @cached_property
    def opener(self) -> str:
        """The mark by which calls are found in text."""
        return "" if self.bare else re.split(r"(?<=[>\]])|\n", self.head)[0]

    @property
    def has_section(self) -> bool:
        """Whether a reply's calls stand together, with no prose between them."""
        return self.bare or self.section != "{calls}"

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The marks after the last call's arguments, in order."""
        return words_of(split_fields(self.call)[-1]) + words_of(split_fields(self.section)[-1])

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All of the format's literal text, without its fields."""
        patterns = [self.section, self.call]
        match self.arguments:
            case Tags(argument):
                patterns.append(argument)
            case Literals(raw_quote=quote):
                patterns.append(quote)
        return tuple(text for each in patterns for text in split_fields(each)[::2] if text)

    def spell(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Write calls, given as names and arguments, as the model would."""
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


@cache
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of the texts, which never matches if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
