"""Writes a tool's schema as rules for arguments between tags."""

from typing import Any

import orjson

from aioinfer.text.grammar.arguments import (
    ALL_TYPES,
    ArgumentWriter,
    Case,
    case_constants,
    case_types,
    json_type,
)
from aioinfer.text.grammar.lark import Lark, one_of, quoted
from aioinfer.text.grammar.raw_strings import string_terminals
from aioinfer.text.grammar.refusals import Strictness
from aioinfer.text.grammar.scalars import NUMBER_KEYWORDS
from aioinfer.text.json_schema import Schema
from aioinfer.text.parser.literals import CONSTANTS
from aioinfer.text.parser.parameters import as_json, types_of
from aioinfer.text.syntax import CDATA, Tags, ToolFormat, fill, split_fields

_FIRST_CHARACTER = {"array": '"["', "object": '"{"', "integer": "/[-0-9]/", "number": "/[-0-9]/"}
_ANY_NUMBER = {"integer": "/-?(0|[1-9][0-9]{0,15})/", "number": r"/-?(0|[1-9][0-9]*)\.[0-9]+/"}


class TagWriter(ArgumentWriter):
    """Strings are written as bare text, and other values as JSON."""

    def __init__(
        self,
        lark: Lark,
        definitions: Schema,
        strictness: Strictness,
        form: ToolFormat,
        original: Any,
    ) -> None:
        super().__init__(lark, definitions, strictness)
        assert isinstance(form.arguments, Tags)
        self._tags = form.arguments
        self._followers = [x.split()[0] for x in (self._tags.opener, *form.closers[:1]) if x]
        self._original = original

    def _constant_arguments(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._tags.spell(arguments)) or '""'

    def _object(self, case: Case, outermost: bool) -> str | None:
        properties, required, others = self._members(case)
        rules = []
        for name, nodes in properties.items():
            marks = ("\n", self._tags.key_closer, self._tags.opener, self._tags.bare_closer)
            is_parsable = name and not any(mark and mark in name for mark in marks)
            key = quoted(name)
            if is_parsable and (rule := self._argument(key, nodes, types_of(name, self._original))):
                rules.append(rule if name in required else f"{rule}?")
            elif name in required:
                return None
        if others is not None:
            key = self._other_keys(list(properties))
            if rule := self._argument(key, others, types_of(None, self._original)):
                rules.append(f"{rule}*")
        return " ".join(rules) or '""'

    def _argument(self, key: str, nodes: list[Any], read_as: set[str]) -> str | None:
        """Return the rule for one argument. The parser will try the types `read_as` on its text."""
        lark = self._lark
        tags = self._tags
        cases = self._cases(nodes)
        opener, _, rest = tags.argument.partition("{key}")
        before = rest.partition("{value}")[0]
        after = split_fields(rest)[-1]
        if is_labelled := "{is_string}" in before:
            read_as = set()
        read_as = set(read_as or ALL_TYPES)
        if "number" in read_as:
            read_as.add("integer")
        rules = []
        texts = self._text_terminals(cases, {"string"} if is_labelled else read_as)
        if texts:
            rules.append(
                f"{lark.literal(fill(before, is_string='true'))} {self._with_closer(texts)}"
            )
        kinds = {kind for case in cases for kind in case_types(case)} & read_as - {"string"}
        if not is_labelled:  # the text terminals already cover these types
            kinds -= {"null", "boolean"} | (
                _unbounded_numbers(cases) if _has_strings(cases) else set()
            )
        if kinds and (value := self._json([*nodes, {"type": sorted(kinds)}])):
            lead = lark.literal(fill(before, is_string="false"))
            rules.append(f"{lead} {value} {lark.literal(after)}")
        return lark.rule(f"{lark.literal(opener)} {key} ({' | '.join(rules)})") if rules else None

    def _with_closer(self, texts: list[str]) -> str:
        """Return a rule for one of the texts and its closing tag.

        Only an unconstrained string may quote the closing tag.
        """
        lark = self._lark
        tags = self._tags
        if "ANY" not in texts or lark.has_token(tags.closer) or len(self._followers) < 2:
            text = "ANY" if "ANY" in texts else " | ".join(texts)
            return f"{lark.up_to(text, tags.closer)} {lark.literal(tags.separator)}"
        # The value goes on after a closing tag unless another tag follows. The "<" alone decides
        # that, or a model that skips a required argument could not be led back to it.
        closer = tags.bare_closer + tags.separator
        followers = one_of(self._followers)
        first = f"ANY & ~(ANY {quoted(tags.bare_closer)} SPACE {followers} ANY)"
        starts = one_of({follower[0]: None for follower in self._followers})
        later = f"{first} & ~(SPACE {followers} ANY)"
        rest = lark.lazy(f"(({later}) {quoted(closer)}) & ~({starts} ANY)")
        return f"{lark.up_to(first, closer)} {rest}*"

    def _text_terminals(self, cases: list[Case], read_as: set[str]) -> list[str]:
        """Return the alternatives of one terminal for strings, constants and unbounded numbers.

        They must share a terminal, since the lexer would never leave a string's for another. A
        string that the parser would take for another type is left out, unless that value fits too.
        """
        words = {word: orjson.loads(json) for word, json in CONSTANTS.items()}
        words = {word: value for word, value in words.items() if json_type(value) in read_as}
        allowed = [word for word in words if any(self._admits(x, words[word]) for x in cases)]
        texts = [one_of(allowed)] if allowed else []
        if "string" not in read_as or not _has_strings(cases):
            return texts
        unbounded = _unbounded_numbers(cases) & read_as
        texts += [_ANY_NUMBER[kind] for kind in sorted(unbounded)]
        misread = [f"ANY {quoted(self._tags.bare_closer)} ANY"]
        if wrong := [word for word in words if word not in allowed]:
            misread.append(f"SPACE {one_of(wrong)} SPACE")
        starts = {
            _FIRST_CHARACTER[kind] for kind in (read_as & _FIRST_CHARACTER.keys()) - unbounded
        }
        if not any(case for case in cases):  # the schema admits any value
            starts = set()
        misread += [f"SPACE {start} ANY" for start in sorted(starts)]
        if self._tags.cdata:
            misread.append(f"{quoted(CDATA[0])} ANY")
        for case in cases:
            if (values := case_constants(case)) is not None:
                if strings := [
                    text
                    for text in self._admitted(case, values, {"string"})
                    if as_json(text, read_as)[0] == '"' and self._tags.bare_closer not in text
                ]:
                    texts.append(one_of(strings))
            elif "string" in case_types(case) and self._json([*case, {"type": "string"}]):
                fits = " & ".join(string_terminals(case, self._strictness) or ["ANY"])
                is_free = fits == "ANY" and len(misread) == 1
                texts.append("ANY" if is_free else f"({fits} & ~({' | '.join(misread)}))")
                if self._tags.cdata:
                    opener, closer = map(quoted, CDATA)
                    texts.append(f"({opener} ({fits} & ~(ANY {closer} ANY)) {closer})")
        return texts

    def _admits(self, case: Case, word: bool | None) -> bool:
        values = case_constants(case)
        return json_type(word) in case_types(case) and (
            values is None or any(x is word for x in values)
        )


def _has_strings(cases: list[Case]) -> bool:
    return any("string" in case_types(case) and case_constants(case) is None for case in cases)


def _unbounded_numbers(cases: list[Case]) -> set[str]:
    """Return the numeric types of which some case admits every value."""
    keywords = {"const", "enum", *NUMBER_KEYWORDS}
    unbounded = (case for case in cases if not any(node.keys() & keywords for node in case))
    return {kind for case in unbounded for kind in case_types(case) & {"integer", "number"}}
