"""Writes a constraint in llguidance's terms."""

import re
from collections.abc import Mapping
from typing import Any

import orjson
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import Formats
from aioinfer.text.grammar.constraints import (
    Choice,
    Constraint,
    ContextFree,
    JsonObject,
    JsonSchema,
    Output,
    Regex,
    Schema,
)
from aioinfer.text.grammar.refusals import BEYOND_JSON, SchemaError, brief, problem_with
from aioinfer.text.grammar.scalars import MAX_PATTERN_CHARACTERS
from aioinfer.text.grammar.schemas import enforceable

MAX_SCHEMA_BYTES = 512 * 1024
"""All of a request's schemas, without their annotations. Also the size of a list of choices."""
MAX_GRAMMAR_CHARACTERS = 64 * 1024
MAX_RULES_AND_GROUPS = 2000
"""llguidance follows a chain of terminals on the native stack, which ends the process if full."""

# One space, or one new line and its indent: a model that loves spaces must still move on.
_ROOMY = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
# As chat templates write calls.
_PLAIN = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def translate(constraint: Constraint, formats: Formats, marker_ids: Mapping[str, int]) -> str:
    """`marker_ids` has the markers that are tokens. Blocks."""
    try:
        return _Writer(constraint, formats, marker_ids).write()
    except SchemaError as error:
        raise constraint.refusal(str(error)) from None


class _Writer:
    """Writes a Lark grammar, and the grammars that it refers to with @.

    The lexer takes the longest match and never goes back, so free text excludes whatever another
    rule could start with, and a `lazy` rule wins as soon as it matches.
    """

    def __init__(self, constraint: Constraint, formats: Formats, ids: Mapping[str, int]) -> None:
        self._constraint = constraint
        self._format = formats.tools
        self._reasoning = None if constraint.thinking == "never" else formats.reasoning
        self._ids = ids
        # Forcing would call back into Python, for the tokens of text that has no alternative.
        self._rules = ['%llguidance {"no_forcing": true}', "ANY: /(?s:.*)/", r"SPACE: /\s*/"]
        self._parts: list[dict[str, Any]] = []
        self._room = MAX_SCHEMA_BYTES

    def write(self) -> str:
        constraint = self._constraint
        if constraint.tools and constraint.tool_choice == "required":
            self._start(self._calls(_PLAIN))
        elif constraint.output is None:
            self._start_freely()
        else:
            reply = self._output(constraint.output)
            if constraint.tools:
                # Two grammars can both start with "{" only if they skip the same whitespace.
                reply += f" | {self._calls(_ROOMY if self._format.bare else _PLAIN)}"
            self._start(reply)
        top = {"lark_grammar": "\n".join(self._rules)}
        return orjson.dumps({"grammars": [top, *self._parts]}).decode()

    def _start(self, reply: str) -> None:
        self._rules.append(f"start: {self._thought('')} ({reply})")

    def _thought(self, indent: str) -> str:
        if self._reasoning is None:
            return ""
        may = self._constraint.thinking == "may"
        opener = f"{indent} {_quoted(self._reasoning.opener)}" if may else ""
        self._rules.append(f"thought[lazy]: {opener} ANY {_quoted(self._reasoning.closer)}")
        thought = "thought" if indent else r"thought /\n{1,2}/?"
        return f"({thought})?" if may else thought

    def _start_freely(self) -> None:
        marks, tools = self._format, self._constraint.tools
        starts = ['"{"'] if tools and marks.bare else []
        if self._reasoning and self._constraint.thinking == "may":
            starts.append(_quoted(self._reasoning.opener))
        free = f"ANY & ~(SPACE ({' | '.join(starts)}) ANY)" if starts else "ANY"
        self._rules.append(f"TEXT: {free}")
        reply = "TEXT"
        if tools:
            calls = self._calls(_PLAIN)
            self._rules.append(f"lead[lazy]: TEXT {_quoted(marks.opener)}")
            if self._constraint.single_call or marks.bare or marks.listed:
                reply += " | lead opened"
            else:
                self._rules.append(f"next[lazy]: ANY {_quoted(marks.opener)}")
                reply += " | lead opened (next opened)* ANY"
            if marks.bare:
                self._rules.append(r"BLANK: /\s+/")
                reply += f" | BLANK? {calls}"
        self._rules.append(f"start: {self._thought('SPACE')} ({reply})")

    def _calls(self, style: Mapping[str, Any]) -> str:
        """Defines `opened`, which follows an opener, and returns a reply that is only calls."""
        marks, single = self._format, self._constraint.single_call
        # Strict tools come first, so that the others cannot use up their room.
        tools = sorted(self._constraint.tools, key=lambda tool: not tool.strict)
        calls = [self._part("json_schema", self._call(t) | {"x-guidance": style}) for t in tools]
        self._rules.append(f"call: {' | '.join(calls)}")
        separator = '", "' if marks.listed else '"; "'
        body = "call"
        if not single and (marks.listed or marks.bare):
            body += f" ({separator} call)*"
        if marks.listed:
            body = f'" "? "[" {body} "]"'
        if marks.closer:
            body = rf'"\n" {body} "\n" {self._marker(marks.closer)}'
        self._rules.append(f"opened: {body}")
        if marks.bare:
            return "opened"
        block = f"{self._marker(marks.opener)} opened"
        return block if single or marks.listed else rf'{block} ("\n" {block})*'

    def _marker(self, text: str) -> str:
        """As its token if it has one, since the model has never seen it spelled out."""
        return f"<[{self._ids[text]}]>" if text in self._ids else _quoted(text)

    def _call(self, tool: Tool) -> Schema:
        try:
            given = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
            arguments = self._schema(given, tool.strict, tags=())
        except (SchemaError, RecursionError) as error:
            if tool.strict:
                raise RequestError(
                    f"In `tools`, the parameters of {tool.name[:100]!r} cannot be enforced: "
                    f"{error}. Change the schema, or turn `strict` off.",
                    "tools",
                ) from None
            arguments = dict(_ANY_OBJECT)
        definitions = arguments.pop("$defs", {})
        properties = {"name": {"const": tool.name}, self._format.arguments_key: arguments}
        return _NO_ARGUMENTS | {
            "properties": properties,
            "required": list(properties),
            "$defs": definitions,
        }

    def _schema(self, given: Any, strict: bool, tags: tuple[str, ...] | None = None) -> Schema:
        schema = enforceable(given, strict, tags)
        try:
            size = len(orjson.dumps(schema))
        except orjson.JSONEncodeError:
            raise SchemaError(BEYOND_JSON) from None
        if size > self._room:
            raise SchemaError(f"a request's schemas may take {MAX_SCHEMA_BYTES:,} bytes in all")
        self._room -= size
        # As deep as it will be in a call, since llguidance's JSON reader has a limit.
        nested = {"properties": {"": {"allOf": schema["allOf"]}}, "$defs": schema["$defs"]}
        if problem := problem_with(_ANY_OBJECT | nested | {"required": [""]}):
            raise SchemaError(problem.replace("required property ''", "the whole"))
        return schema

    def _output(self, output: Output) -> str:
        match output:
            case JsonObject():
                return self._part("json_schema", _ANY_OBJECT | {"x-guidance": _ROOMY})
            case JsonSchema(schema):
                rewritten = self._schema(schema, strict=True)
                return self._part("json_schema", rewritten | {"x-guidance": _ROOMY})
            case Regex(pattern):
                pattern = regex_to_lark(_bounded(pattern, MAX_PATTERN_CHARACTERS), "d") or "(?:)"
                return self._part("lark_grammar", f"start: /{pattern}/")
            case Choice(options):
                if not options:
                    raise SchemaError("there is nothing to choose from")
                text = _bounded(" | ".join(map(_quoted, options)), MAX_SCHEMA_BYTES)
                return self._part("lark_grammar", f"start: CHOICE\nCHOICE: {text}")
            case ContextFree(text):
                return self._part("lark_grammar", _as_lark(_bounded(text, MAX_GRAMMAR_CHARACTERS)))

    def _part(self, kind: str, grammar: str | Schema) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, kind: grammar})
        return f"@{name}"


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def _bounded(text: str, limit: int) -> str:
    if len(text) > limit:
        raise SchemaError(f"it has {len(text):,} characters, and the limit is {limit:,}")
    return text


def _as_lark(text: str) -> str:
    if re.search(r"(?m)^[ \t]*+[\w-]++[ \t]*+::=", text):
        _check_size(text.replace("::=", ":"))
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # the converter raises `Exception` itself
            raise SchemaError(f"it is not valid GBNF: {brief(str(error))}") from None
    if "%json" in text:  # it would escape every check and limit on schemas
        raise SchemaError("`%json` is not supported inside a grammar (send a JSON Schema instead)")
    _check_size(text)
    return text


def _check_size(text: str) -> None:
    if sum(map(text.count, ":([")) > MAX_RULES_AND_GROUPS:
        raise SchemaError(f"it has more than {MAX_RULES_AND_GROUPS:,} rules and brackets")
