"""The terms in which a syntax for tool calls or reasoning is described.

`derivation` finds such a description in a chat template, and `formats` has the written ones. A
pattern is text as the model writes it, with fields such as `{name}` in braces.
"""

# ruff: noqa: RUF001  (DeepSeek's marks have full-width bars)

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

from aioinfer.text.json_schema import JSON_TYPES

CDATA = ("<![CDATA[", "]]>")

MENTION = r"[ \t\n(]`"
"""Two characters that open inline code. A mark right after them is only mentioned, and is text."""

_FIELD = re.compile(r"\{(calls|object|name|arguments|id|index|key|value|is_string|type)\}")

COMPOUND_MARK = r"<\|\w+\|>\w+<\|\w+\|>|\]<\]\w+\[>\[<[^\s<>]*>?"
"""One mark in several tokens: Kimi K3's `<|open|>think<|sep|>`, or a tag after MiniMax's prefix."""


@cache
def split_fields(pattern: str) -> tuple[str, ...]:
    """Split a pattern into literal text, at even indices, and field names, at odd ones."""
    return tuple(_FIELD.split(pattern))


@cache
def words_of(text: str) -> tuple[str, ...]:
    """Split a pattern's literal text into words, between which models vary the whitespace."""
    letter = r"(?:｜ |[^\s<>\]])"  # DeepSeek V4.1 has a space inside its tags' names
    return tuple(re.findall(rf"{COMPOUND_MARK}|<?{letter}*[>\]]+|<?{letter}+|<", text))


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

    @property
    def is_json(self) -> bool:
        """Whether this is JSON, with or without spaces and sorted keys."""
        spaced = replace(self, assign=self.assign.strip() + " ", colon=": ", comma=", ")
        return replace(spaced, sorts_keys=False) == JSON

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
    """The pattern of one argument, with `{key}`, `{value}` and perhaps a label.

    The label comes between the two, and is `{is_string}` or the value's JSON `{type}`.
    """
    cdata: bool = False
    """Whether a string with special characters is wrapped in CDATA."""
    quotes_strings: bool = False
    """Whether strings are JSON too, and so no value is bare text."""
    integer_type: str = "integer"
    """The `{type}` of an integer."""

    @property
    def is_labelled(self) -> bool:
        return len(split_fields(self.argument)) > 5

    def labelled(self, pattern: str, json_type: str) -> str:
        """Fill in the label, in a part of `argument`, for a value of `json_type`."""
        name = self.integer_type if json_type == "integer" else json_type
        return fill(pattern, is_string=JSON.spell(json_type == "string"), type=name)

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
        text = value if isinstance(value, str) and not self.quotes_strings else JSON.spell(value)
        if self.cdata and isinstance(value, str) and re.search("[<&\n]", value):
            text = value.join(CDATA)
        return fill(self.labelled(self.argument, JSON_TYPES[type(value)]), key=key, value=text)


@dataclass(frozen=True, kw_only=True)
class Elements:
    """A syntax for arguments as elements that are named by their keys: `<city>Oslo</city>`.

    The tool's schema gives the values' types.
    """

    opener: str
    """The start of an opening tag, up to the key."""
    closer: str
    """The start of a closing tag, up to the key."""
    key_closer: str
    """The end of either tag."""
    separator: str = ""
    """The whitespace after an argument."""
    item: str = ""
    """The key of an array's items. Without one, arrays and objects are JSON, and not elements."""

    def opening_tag(self, key: str) -> str:
        return self.opener + key + self.key_closer

    def closing_tag(self, key: str) -> str:
        return self.closer + key + self.key_closer

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self.element(key, arguments[key]) + self.separator for key in arguments)

    def element(self, key: str, value: Any) -> str:
        return self.opening_tag(key) + self.content(value) + self.closing_tag(key)

    def content(self, value: Any) -> str:
        """Write what stands between a value's tags."""
        if self.item and isinstance(value, dict):
            return "".join(self.element(key, value[key]) for key in value)
        if self.item and isinstance(value, list):
            return "".join(self.element(self.item, item) for item in value)
        return value if isinstance(value, str) else JSON.spell(value)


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
    """The pattern of one call, with `{name}` and `{arguments}`, or a JSON `{object}` of both.

    An `{id}`, an `{index}` or the name again may stand before the arguments or the object.
    """
    section: str = "{calls}"
    """The pattern around all of a reply's calls."""
    separator: str = ""
    """The text between two calls."""
    arguments: Literals | Tags | Elements = JSON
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
        if self.bare:
            return ""
        compound = re.match(COMPOUND_MARK, self.head)
        return compound[0] if compound else re.split(r"(?<=[>\]])|\n", self.head)[0]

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
            case Elements() as elements:
                patterns += elements.opener, elements.closer
        return tuple(text for each in patterns for text in split_fields(each)[::2] if text)

    def spell(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Write calls, given as names and arguments, as the model would."""
        texts = [
            fill(
                self.call,
                object=self.arguments.spell(
                    dict(zip(self.object_keys, (name, arguments), strict=True))
                ),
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
    variants: tuple["ReasoningFormat", ...] = ()
    """The marks of the thoughts that the prompt opens at other levels of effort."""
    closes_unopened: bool = False
    """A reply without a thought starts with the closer alone."""


@dataclass(frozen=True)
class Blocks:
    """The marks of a reply whose text is a block of its own, beside its thought and its calls."""

    opener: str
    closer: str
    header: str = ""
    """What every block starts with. The prompt may end with the first block's header."""
    ending: str = ""
    """What follows the last block, before the token that ends the reply."""


@cache
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of the texts, which never matches if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
