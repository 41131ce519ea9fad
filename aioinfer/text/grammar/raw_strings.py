"""Turns a schema's string keywords into terminals, for strings that have no quotes or escapes."""

import re
from collections.abc import Sequence

from llguidance import LLMatcher, regex_to_lark

from aioinfer.text.grammar.refusals import Strictness, short_error
from aioinfer.text.json_schema import Schema

# llguidance has these formats only inside JSON's quotes. Each pattern admits the usual spellings.
_LATE_DAY = r"(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_MULTIPLE_OF_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[0-9a-fA-F]{1,4}"
_IN_URI = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[\w+'-]+(?:\.[\w+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [rf"{_HEX}(?::{_HEX}){{7}}", rf"(?:{_HEX}(?::{_HEX}){{0,6}})?::"]
        + [
            rf"(?:{_HEX}(?::{_HEX}){{0,{6 - after}}})?:(?::{_HEX}){{{after}}}"
            for after in range(1, 7)
        ]
    ),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(?:#{_IN_URI})?",
}
_REGEX_PIECES = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_terminals(case: Sequence[Schema], strictness: Strictness) -> list[str]:
    """Return terminals that a string must all match to fit the schemas of `case`."""
    terminals = []
    min_length = max((int(node.get("minLength", 0)) for node in case), default=0)
    max_length = min((int(node["maxLength"]) for node in case if "maxLength" in node), default="")
    if min_length or max_length != "":
        terminals.append(f"/(?s:.{{{min_length},{max_length}}})/")
    for node in case:
        if "format" in node:
            terminals.append(_terminal(FORMAT_PATTERNS[node["format"]]))
        if "pattern" in node:
            terminal = pattern_terminal(node["pattern"])
            if problem := short_error(LLMatcher.validate_grammar(f"start: {terminal}")):
                strictness.refuse(
                    f"`pattern` {node['pattern'][:50]!r} of a string in tags: {problem}"
                )
            else:
                terminals.append(terminal)
    return terminals


def pattern_terminal(pattern: str) -> str:
    return _terminal(_as_whole_match(pattern))


def _terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def _as_whole_match(pattern: str) -> str:
    """Rewrite a schema's `pattern`, which may match anywhere, to match a whole string."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECES.findall(pattern):
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        if pieces[:1] == ["^"]:
            pieces.pop(0)
        else:
            pieces.insert(0, "(?s:.*)")
        if pieces[-1:] == ["$"]:
            pieces.pop()
        else:
            pieces.append("(?s:.*)")
    return "|".join(f"(?:{''.join(pieces)})" for pieces in branches)
