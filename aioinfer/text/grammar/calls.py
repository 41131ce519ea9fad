"""Writes rules for the calls of a request's tools, in the model's own format."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import CALL
from aioinfer.text.grammar.arguments import OPTIONAL_SPACES
from aioinfer.text.grammar.constraints import Constraint
from aioinfer.text.grammar.element_arguments import ElementWriter
from aioinfer.text.grammar.lark import Lark
from aioinfer.text.grammar.literal_arguments import LiteralWriter
from aioinfer.text.grammar.refusals import SchemaError, Strictness, schema_problem
from aioinfer.text.grammar.schemas import Discriminators, enforceable
from aioinfer.text.grammar.tag_arguments import TagWriter
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import Elements, Literals, Tags, ToolFormat, split_fields

ANY_OBJECT = {"type": "object"}
FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""llguidance's options for JSON with the spaces that chat templates write."""

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = {"allOf": [ANY_OBJECT], "$defs": {}}
_ATTRIBUTE = re.compile(r"(?<= )\w+=\Z")
_FIELDS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,4}/"}


class CallWriter:
    def __init__(self, lark: Lark, constraint: Constraint, style: Mapping[str, Any]) -> None:
        self._lark = lark
        self._constraint = constraint
        self._style = style
        # Strict tools come first, so that the others cannot use up the request's size limit.
        self._tools = sorted(constraint.tools, key=lambda tool: not tool.strict)
        self._schemas: dict[str, Schema] = {}
        self._arguments: dict[tuple[str, object], str] = {}

    def whole(self, form: ToolFormat) -> str:
        """Return the rule for a reply that is only calls."""
        block = f"{self._lark.literal(form.opener)} {self.after_opener(form)}"
        if self._constraint.single_call or form.has_section:
            return block
        separator = self._lark.literal(form.separator)
        if form.separator == "\n":  # models that share a written format differ in this
            separator = f"({separator} {separator}?)?"
        return f"{block} ({separator} {block})*"

    def after_opener(self, form: ToolFormat) -> str:
        """Return the rule for what follows the opener: one call, or a section of calls."""
        literal = self._lark.literal
        call_head, *_, call_tail = split_fields(form.call)
        head = form.head.removeprefix(form.opener)
        # `to=` goes with the name, or the lexer would take `to=search` for the start of `to=self`.
        stem = "".join(_ATTRIBUTE.findall(head)) if call_head else ""
        head = head.removesuffix(stem)
        call_head = call_head.removesuffix(stem)
        call = self._call(form, stem)
        body = f'" "? {literal(head[1:])}' if head.startswith(" ") else literal(head)
        body += f" {call} {literal(call_tail)}"
        if form.has_section and not self._constraint.single_call:
            body += f" ({literal(form.separator + call_head)} {call} {literal(call_tail)})*"
        return self._lark.rule(f"{body} {literal(split_fields(form.section)[-1])}")

    def message(self, form: ToolFormat) -> str:
        """Return the rule for a Harmony call, without the closer, which is an EOS token."""
        head, *_, tail = split_fields(form.call)
        literal = self._lark.literal
        return f"{literal(head)} {self._call(form)} {literal(tail.removesuffix(CALL))}"

    def _call(self, form: ToolFormat, stem: str = "") -> str:
        """Return the rule for `stem` and a call of any tool, from its first field to its last."""
        head, *_, tail = split_fields(form.call)
        middle = form.call[len(head) : len(form.call) - len(tail)]
        rules = []
        for tool in self._tools:
            parts: list[str] = []
            text = stem  # the name is one literal with the text around it
            for index, piece in enumerate(split_fields(middle)):
                if index % 2 == 0:
                    text += piece
                elif piece == "name":
                    text += tool.name
                else:
                    field = _FIELDS.get(piece) or self._field(form, tool, piece)
                    parts += self._lark.literal(text), field
                    text = ""
            rules.append(" ".join([*parts, self._lark.literal(text)]))
        return self._lark.rule(*rules)

    def _field(self, form: ToolFormat, tool: Tool, field: str) -> str:
        """Return the rule for a tool's `{arguments}` or `{object}` field."""
        key = (tool.name, form.object_keys if field == "object" else form.arguments)
        if key in self._arguments:
            return self._arguments[key]
        # A schema that cannot be enforced fails the request only if a call is required.
        strict = tool.strict and self._constraint.tool_choice == "required"
        original = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
        try:
            if tool.name not in self._schemas:
                self._schemas[tool.name] = checked_schema(
                    self._lark, original, strict, discriminators=()
                )
            rule = self._write(form, tool, field, self._schemas[tool.name], strict)
        except (SchemaError, RecursionError) as error:
            if strict:
                raise RequestError(
                    f"In `tools`, the parameters of {tool.name[:100]!r} cannot be enforced: "
                    f"{error}. Change the schema, or turn `strict` off.",
                    "tools",
                ) from None
            with self._lark.unmetered():
                rule = self._write(form, tool, field, _ANY_ARGUMENTS, strict)
        self._arguments[key] = rule
        return rule

    def _write(self, form: ToolFormat, tool: Tool, field: str, schema: Schema, strict: bool) -> str:
        syntax = form.arguments
        if isinstance(syntax, Literals) and syntax.is_json and syntax.sorts_keys:
            schema = orjson.loads(orjson.dumps(schema, option=orjson.OPT_SORT_KEYS))
        if field == "object":
            assert isinstance(syntax, Literals)
            spaces = {"item_separator": syntax.comma, "key_separator": syntax.colon}
            style = FIXED_SPACES | spaces if self._style is FIXED_SPACES else self._style
            arguments = {"allOf": schema["allOf"]}
            properties = dict(zip(form.object_keys, ({"const": tool.name}, arguments), strict=True))
            call = {
                "properties": properties,
                "required": list(properties),
                "$defs": schema["$defs"],
            }
            return self._lark.part("json_schema", _NO_ARGUMENTS | call | {"x-guidance": style})
        if isinstance(syntax, Literals) and syntax.is_json:
            return self._lark.part("json_schema", schema | {"x-guidance": OPTIONAL_SPACES})
        definitions = schema["$defs"]
        strictness = Strictness(strict)
        if isinstance(syntax, Elements):
            return ElementWriter(self._lark, definitions, strictness, syntax).write(schema)
        if isinstance(syntax, Tags):
            return TagWriter(self._lark, definitions, strictness, form, tool.parameters).write(
                schema
            )
        return LiteralWriter(self._lark, definitions, strictness, syntax).write(schema)


def checked_schema(
    lark: Lark, original: Any, strict: bool, discriminators: Discriminators = None
) -> Schema:
    """Make a schema enforceable, count it against the size limit, and let llguidance check it."""
    schema = enforceable(original, strict, discriminators)
    lark.count_size(schema)
    # Check the schema nested as it will be in a call, since llguidance limits JSON's depth.
    nested = {"properties": {"": {"allOf": schema["allOf"]}}, "$defs": schema["$defs"]}
    if problem := schema_problem(ANY_OBJECT | nested | {"required": [""]}):
        raise SchemaError(problem.replace("required property ''", "the whole"))
    return schema
