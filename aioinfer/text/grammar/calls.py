"""Writes rules for the calls of a request's tools, in the model's own format."""

from collections.abc import Mapping
from typing import Any

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import CALL, JSON, ToolFormat, split_fields
from aioinfer.text.grammar.arguments import COMPACT_OR_NOT, write_arguments
from aioinfer.text.grammar.constraints import Constraint, Schema
from aioinfer.text.grammar.lark import Lark
from aioinfer.text.grammar.refusals import SchemaError, problem_with
from aioinfer.text.grammar.schemas import Tags, enforceable

ANY_OBJECT = {"type": "object"}
PLAIN = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""JSON as chat templates write it."""

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = {"allOf": [ANY_OBJECT], "$defs": {}}
_FIELDS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,4}/"}


class CallWriter:
    def __init__(self, lark: Lark, constraint: Constraint, style: Mapping[str, Any]) -> None:
        self._lark = lark
        self._constraint = constraint
        self._style = style
        # Strict tools come first, so that the others cannot use up their room.
        self._tools = sorted(constraint.tools, key=lambda tool: not tool.strict)
        self._schemas: dict[str, Schema] = {}
        self._arguments: dict[tuple[str, object], str] = {}

    def whole(self, form: ToolFormat) -> str:
        """A reply that is only calls."""
        block = f"{self._lark.literal(form.opener)} {self.after_opener(form)}"
        if self._constraint.single_call or form.has_section:
            return block
        return f"{block} ({self._lark.literal(form.separator)} {block})*"

    def after_opener(self, form: ToolFormat) -> str:
        literal = self._lark.literal
        call_head, *_, call_tail = split_fields(form.call)
        call = self._call(form)
        head = form.head.removeprefix(form.opener)
        body = f'" "? {literal(head[1:])}' if head.startswith(" ") else literal(head)
        body += f" {call} {literal(call_tail)}"
        if form.has_section and not self._constraint.single_call:
            body += f" ({literal(form.separator + call_head)} {call} {literal(call_tail)})*"
        return self._lark.rule(f"{body} {literal(split_fields(form.section)[-1])}")

    def message(self, form: ToolFormat) -> str:
        """One of gpt-oss's, whose closing mark is the token that ends the reply."""
        head, *_, tail = split_fields(form.call)
        literal = self._lark.literal
        return f"{literal(head)} {self._call(form)} {literal(tail.removesuffix(CALL))}"

    def _call(self, form: ToolFormat) -> str:
        """From a call's first field to its last."""
        head, *_, tail = split_fields(form.call)
        middle = form.call[len(head) : len(form.call) - len(tail)]
        rules = []
        for tool in self._tools:
            pieces = [""]  # the name is one text with its neighbours
            for at, piece in enumerate(split_fields(middle)):
                if at % 2 == 0 or piece == "name":
                    pieces[-1] += tool.name if at % 2 else piece
                else:
                    pieces += [_FIELDS.get(piece) or self._field(form, tool, piece), ""]
            rules.append(
                " ".join(x if at % 2 else self._lark.literal(x) for at, x in enumerate(pieces))
            )
        return self._lark.rule(*rules)

    def _field(self, form: ToolFormat, tool: Tool, field: str) -> str:
        key = (tool.name, form.object_keys if field == "object" else form.arguments)
        if key in self._arguments:
            return self._arguments[key]
        # A tool that the model may pass over does not fail the request for what it cannot have.
        strict = tool.strict and self._constraint.tool_choice == "required"
        given = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
        try:
            if tool.name not in self._schemas:
                self._schemas[tool.name] = checked_schema(self._lark, given, strict, tags=())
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
        if field == "object":
            arguments = {"allOf": schema["allOf"]}
            properties = dict(zip(form.object_keys, ({"const": tool.name}, arguments), strict=True))
            call = {
                "properties": properties,
                "required": list(properties),
                "$defs": schema["$defs"],
            }
            return self._lark.part(
                "json_schema", _NO_ARGUMENTS | call | {"x-guidance": self._style}
            )
        if form.arguments == JSON:
            return self._lark.part("json_schema", schema | {"x-guidance": COMPACT_OR_NOT})
        return write_arguments(self._lark, form, schema, tool.parameters, strict)


def checked_schema(lark: Lark, given: Any, strict: bool, tags: Tags = None) -> Schema:
    schema = enforceable(given, strict, tags)
    lark.make_room(schema)
    # As deep as it will be in a call, since llguidance's JSON reader has a limit.
    nested = {"properties": {"": {"allOf": schema["allOf"]}}, "$defs": schema["$defs"]}
    if problem := problem_with(ANY_OBJECT | nested | {"required": [""]}):
        raise SchemaError(problem.replace("required property ''", "the whole"))
    return schema
