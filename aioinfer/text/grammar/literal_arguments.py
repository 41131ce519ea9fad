"""Writes a tool's schema as rules for arguments in Gemma's or Python's literals."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioinfer.text.grammar.arguments import (
    ArgumentWriter,
    Case,
    case_constants,
    case_types,
    group,
    json_type,
)
from aioinfer.text.grammar.lark import Lark, one_of, quoted
from aioinfer.text.grammar.raw_strings import string_terminals
from aioinfer.text.grammar.refusals import SchemaError, Strictness
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import JSON, Literals


class _Member(NamedTuple):
    """The rule for one key and its value."""

    rule: str
    is_required: bool


class LiteralWriter(ArgumentWriter):
    def __init__(
        self, lark: Lark, definitions: Schema, strictness: Strictness, syntax: Literals
    ) -> None:
        super().__init__(lark, definitions, strictness)
        self._syntax = syntax
        self._comma = lark.literal(syntax.comma)
        self._values: dict[frozenset[int], str | None] = {}

    def _constant_arguments(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._syntax.spell(arguments))

    def _value(self, nodes: Sequence[Any]) -> str | None:
        """Return the rule for a value that fits all of `nodes`, or None if no value does.

        The rule's name is recorded before its body is written, so that a schema can be recursive.
        """
        key = frozenset(id(node) for node in nodes if node is not True)
        if key not in self._values:
            name = self._values[key] = self._lark.new_name()
            rules = [x for case in self._cases(nodes) for x in self._rules(case) if x is not None]
            self._values[key] = self._lark.define(name, " | ".join(rules)) if rules else None
        return self._values[key]

    def _rules(self, case: Case) -> Iterator[str | None]:
        syntax = self._syntax
        types = case_types(case)
        if (values := case_constants(case)) is not None:
            values = self._admitted(case, values, types)
            yield self._constant_strings([value for value in values if isinstance(value, str)])
            if numbers := [x for x in values if json_type(x) in ("integer", "number")]:
                yield self._json([{"enum": numbers}])
            others = (x for x in values if json_type(x) not in ("string", "integer", "number"))
            yield from (self._lark.literal(syntax.spell(x, outermost=False)) for x in others)
            return
        if "null" in types:
            yield quoted(syntax.spell(None))
        if "boolean" in types:
            yield one_of(syntax.constants[:2])
        if "integer" in types:
            yield self._json([*case, {"type": "number" if "number" in types else "integer"}])
        if "string" in types:
            yield self._string(case)
        for kind in sorted(types & {"array", "object"}):
            if self._needs_json(case, kind):
                yield self._json([*case, {"type": kind}])  # the parser accepts JSON here too
            else:
                yield self._array(case) if kind == "array" else self._object(case, False)

    def _constant_strings(self, strings: list[str]) -> str | None:
        if not (quote := self._syntax.raw_quote):
            return self._lark.terminal(one_of(map(JSON.spell, strings))) if strings else None
        strings = [text for text in strings if quote not in text]
        return self._raw_string(one_of(strings)) if strings else None

    def _raw_string(self, text: str) -> str:
        quote = self._syntax.raw_quote
        return f"{self._lark.literal(quote)} {self._lark.up_to(text, quote)}"

    def _string(self, case: Case) -> str | None:
        """Return the rule for a string: a raw one if the syntax and the keywords allow, or JSON."""
        in_json = self._json([*case, {"type": "string"}])
        if not (quote := self._syntax.raw_quote) or in_json is None:
            return in_json
        try:
            terminals = string_terminals(case, Strictness(strict=True))
        except SchemaError:
            return in_json
        unquoted = f"~(ANY {quoted(quote)} ANY)"
        return self._raw_string(" & ".join([*terminals, unquoted]) if terminals else "ANY")

    def _array(self, case: Case) -> str | None:
        items = self._items(case, self._value, self._comma)
        return None if items is None else f'"[" {items} "]"'

    def _object(self, case: Case, outermost: bool) -> str | None:
        lark = self._lark
        syntax = self._syntax
        properties, required, others = self._members(case)
        members = []
        for name in sorted(properties, key=str.lower) if syntax.sorts_keys else properties:
            if (value := self._value(properties[name])) is not None:
                key = lark.literal(syntax.key(name, outermost))
                members.append(_Member(f"{key} {value}", name in required))
            elif name in required:
                return None
        if others is not None and (value := self._value(others)) is not None:
            other = lark.rule(f"{self._other_key(list(properties), outermost)} {value}")
            members.append(_Member(f"{other} ({self._comma} {other})*", False))
        opener, closer = map(quoted, syntax.brackets if outermost else "{}")
        inside = group(self._member_sequence(members), optional=not required) if members else ""
        return f"{opener} {inside} {closer}"

    def _other_key(self, named: list[str], outermost: bool) -> str:
        separator = self._syntax.assign if outermost else self._syntax.colon
        key = self._other_keys(named)
        if not self._syntax.has_bare_keys(outermost):
            key = r'/"[^"\\\x00-\x1f]*"/' + (
                f" & ~{one_of(map(JSON.spell, named))}" if named else ""
            )
        # The terminal includes the separator, as named keys do, since the lexer never backtracks.
        whole = self._lark.terminal(f"({key}) {quoted(separator.rstrip())}")
        return f"{whole} {self._lark.literal(separator[len(separator.rstrip()) :])}"

    def _member_sequence(self, members: list[_Member]) -> str:
        """Return a rule for one or more of the members, in order, with all the required ones.

        Splitting the list in halves keeps the rules few and shallow.
        """
        if len(members) == 1:
            return members[0].rule
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = (self._lark.rule(self._member_sequence(half)) for half in halves)
        needs_first, needs_second = (any(x.is_required for x in half) for half in halves)
        rule = f"{first} " + group(f"{self._comma} {second}", optional=not needs_second)
        return rule if needs_first else f"{rule} | {second}"
