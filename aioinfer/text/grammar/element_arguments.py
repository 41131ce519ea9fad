"""Writes a tool's schema as rules for arguments that are elements named by their keys."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from aioinfer.text.grammar.arguments import Case, case_constants, case_types, json_type
from aioinfer.text.grammar.bare_text import BareTextWriter
from aioinfer.text.grammar.lark import Lark, quoted
from aioinfer.text.grammar.refusals import Strictness
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import Elements

_CONTAINERS = frozenset({"array", "object"})
_NOT_EMPTY = {"minItems": 1}


class ElementWriter(BareTextWriter):
    def __init__(
        self, lark: Lark, definitions: Schema, strictness: Strictness, syntax: Elements
    ) -> None:
        super().__init__(lark, definitions, strictness)
        self._syntax = syntax
        self._rests: dict[tuple[str | None, frozenset[int]], str | None] = {}

    def _constant_arguments(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._syntax.spell(arguments)) or '""'

    def _object(self, case: Case, outermost: bool) -> str | None:
        lark = self._lark
        syntax = self._syntax
        properties, required, others = self._members(case)
        separator = lark.literal(syntax.separator if outermost else "")
        rules = []
        for name, nodes in properties.items():
            if rule := self._element(name, nodes):
                rules.append(f"({rule} {separator}){'' if name in required else '?'}")
            elif name in required:
                return None
        if others is not None and (rest := self._rest(None, others)):
            # An object that started with an item would be read as an array.
            key = self._other_keys([*properties, *filter(None, [syntax.item])])
            rules.append(f"({self._tag(syntax.opener, key)} {rest} {separator})*")
        return " ".join(rules) or ('""' if outermost else "")

    def _element(self, key: str, nodes: list[Any]) -> str | None:
        syntax = self._syntax
        is_parsable = (
            key
            and not any(mark in key for mark in ("\n", syntax.key_closer, syntax.opener))
            and not syntax.opening_tag(key).startswith(syntax.closer)
        )
        if not (is_parsable and (rest := self._rest(key, nodes))):
            return None
        return self._lark.rule(f"{self._lark.literal(syntax.opening_tag(key))} {rest}")

    def _tag(self, start: str, key: str) -> str:
        """Return the rule for a tag with the terminal `key`.

        The tag's text is one terminal, as that of a named tag is, since the lexer never backtracks.
        """
        tokens, text = self._lark.split_after_tokens(start)
        parts = (text and quoted(text), key, quoted(self._syntax.key_closer))
        return f"{self._lark.literal(tokens)} {self._lark.terminal(' '.join(filter(None, parts)))}"

    def _rest(self, key: str | None, nodes: list[Any]) -> str | None:
        """Return the rule for a value and the closing tag of `key`, or with None, of any key.

        The rule's name is recorded before its body is written, so that a schema can be recursive.
        """
        known_as = (key, frozenset(id(node) for node in nodes if node is not True))
        if known_as not in self._rests:
            name = self._rests[known_as] = self._lark.new_name()
            rules = " | ".join(self._alternatives(key, nodes))
            self._rests[known_as] = self._lark.define(name, rules) if rules else None
        return self._rests[known_as]

    def _alternatives(self, key: str | None, nodes: list[Any]) -> Iterator[str]:
        lark = self._lark
        syntax = self._syntax
        cases = self._cases(nodes)
        read_as = {kind for case in cases for kind in _types(case)}
        nested = read_as & _CONTAINERS if syntax.item else set()
        if key is None:
            any_key = self._other_keys([])
            closing_tag = self._tag(syntax.closer, any_key)
            text_end = syntax.closer
            after_text = lark.terminal(f"{any_key} {quoted(syntax.key_closer)}")
        else:
            text_end = syntax.closing_tag(key)
            closing_tag = lark.literal(text_end)
            after_text = ""
        closer = syntax.closer if lark.has_token(syntax.closer) else text_end
        if texts := self._text_terminals(cases, read_as, closer, syntax.opener if nested else ""):
            text = "ANY" if "ANY" in texts else " | ".join(texts)
            yield f"{lark.up_to(text, text_end)} {after_text}"
        kinds = self._kinds_beside_text(cases, read_as) - nested
        contents = [self._json([*nodes, {"type": sorted(kinds)}])] if kinds else []
        for case in cases:
            for kind in sorted(nested & case_types(case)):
                contents += self._containers(case, kind, may_be_empty="string" not in read_as)
        yield from (f"{content} {closing_tag}" for content in contents if content is not None)

    def _containers(self, case: Case, kind: str, may_be_empty: bool) -> list[str | None]:
        """Return the rules for the content of an array or an object."""
        if (values := case_constants(case)) is not None:
            admitted = self._admitted(case, values, {kind})
            return [self._lark.literal(self._syntax.content(value)) for value in admitted]
        if self._needs_json(case, kind):
            return [self._json([*case, {"type": kind}])]  # the parser accepts JSON here too
        if kind == "object":
            return [self._object(case, outermost=False)]
        item = partial(self._element, self._syntax.item)
        return [self._items(case if may_be_empty else [*case, _NOT_EMPTY], item, comma="")]


def _types(case: Case) -> set[str]:
    """Return the types that the parser will try for a case, which its constants narrow."""
    values = case_constants(case)
    return case_types(case) if values is None else set(map(json_type, values))
