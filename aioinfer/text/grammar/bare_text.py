"""The base of the writers whose strings have no quotes, and so can look like other values."""

import orjson

from aioinfer.text.grammar.arguments import (
    ArgumentWriter,
    Case,
    case_constants,
    case_types,
    json_type,
)
from aioinfer.text.grammar.lark import one_of, quoted
from aioinfer.text.grammar.raw_strings import string_terminals
from aioinfer.text.grammar.scalars import NUMBER_KEYWORDS
from aioinfer.text.parser.literals import CONSTANTS
from aioinfer.text.parser.parameters import as_json
from aioinfer.text.syntax import CDATA

_FIRST_CHARACTER = {"array": '"["', "object": '"{"', "integer": "/[-0-9]/", "number": "/[-0-9]/"}
_ANY_NUMBER = {"integer": "/-?(0|[1-9][0-9]{0,15})/", "number": r"/-?(0|[1-9][0-9]*)\.[0-9]+/"}


class BareTextWriter(ArgumentWriter):
    _has_cdata = False

    def _text_terminals(
        self, cases: list[Case], read_as: set[str], closer: str, opener: str = ""
    ) -> list[str]:
        """Return the alternatives of one terminal for strings, constants and unbounded numbers.

        They must share a terminal, since the lexer would never leave a string's for another. A
        string that the parser would take for another type is left out, unless that value fits too.
        So is one that holds `closer` and has limits, or that starts with a nested `opener`.
        """
        words = {word: orjson.loads(json) for word, json in CONSTANTS.items()}
        words = {word: value for word, value in words.items() if json_type(value) in read_as}
        allowed = [word for word in words if any(self._admits(x, words[word]) for x in cases)]
        texts = [one_of(allowed)] if allowed else []
        if "string" not in read_as:
            return texts
        unbounded = _unbounded_numbers(cases) & read_as if _has_strings(cases) else set()
        texts += [_ANY_NUMBER[kind] for kind in sorted(unbounded)]
        misread = [f"ANY {quoted(closer)} ANY"]
        if wrong := [word for word in words if word not in allowed]:
            misread.append(f"SPACE {one_of(wrong)} SPACE")
        starts = {
            _FIRST_CHARACTER[kind] for kind in (read_as & _FIRST_CHARACTER.keys()) - unbounded
        }
        if not any(case for case in cases):  # the schema admits any value
            starts = set()
        misread += [f"SPACE {start} ANY" for start in sorted(starts)]
        if opener:
            misread.append(f"SPACE {quoted(opener)} ANY")
        if self._has_cdata:
            misread.append(f"{quoted(CDATA[0])} ANY")
        for case in cases:
            if (values := case_constants(case)) is not None:
                if strings := [
                    text
                    for text in self._admitted(case, values, {"string"})
                    if as_json(text, read_as)[0] == '"' and closer not in text
                ]:
                    texts.append(one_of(strings))
            elif "string" in case_types(case) and self._json([*case, {"type": "string"}]):
                fits = " & ".join(string_terminals(case, self._strictness) or ["ANY"])
                is_free = fits == "ANY" and len(misread) == 1
                texts.append("ANY" if is_free else f"({fits} & ~({' | '.join(misread)}))")
                if self._has_cdata:
                    start, end = map(quoted, CDATA)
                    texts.append(f"({start} ({fits} & ~(ANY {end} ANY)) {end})")
        return texts

    def _kinds_beside_text(self, cases: list[Case], read_as: set[str]) -> set[str]:
        """Return the types that the cases admit, and that the text terminals do not cover."""
        kinds = {kind for case in cases for kind in case_types(case)} & read_as
        covered = _unbounded_numbers(cases) if _has_strings(cases) else set()
        return kinds - {"string", "null", "boolean"} - covered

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
