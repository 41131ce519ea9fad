"""A schema's keywords for strings, as terminals for strings that have no quotes or escapes."""

import re
from collections.abc import Sequence

from llguidance import LLMatcher, regex_to_lark

from aioinfer.text.grammar.constraints import Schema
from aioinfer.text.grammar.refusals import Judge, brief

# llguidance has these only between JSON's quotes. Each admits the usual spellings, and no others.
_LATE_DAY = r"(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[0-9a-fA-F]{1,4}"
_IN_URI = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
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


def string_terminals(case: Sequence[Schema], judge: Judge) -> list[str]:
    """A string fits all of `case` if it matches all of these."""
    terminals = []
    least = max((int(node.get("minLength", 0)) for node in case), default=0)
    most = min((int(node["maxLength"]) for node in case if "maxLength" in node), default="")
    if least or most != "":
        terminals.append(f"/(?s:.{{{least},{most}}})/")
    for node in case:
        if "format" in node:
            terminals.append(_terminal(_FORMATS[node["format"]]))
        if "pattern" in node:
            terminal = pattern_terminal(node["pattern"])
            if problem := brief(LLMatcher.validate_grammar(f"start: {terminal}")):
                judge.refuse(f"`pattern` {node['pattern'][:50]!r} of a string in tags: {problem}")
            else:
                terminals.append(terminal)
    return terminals


def pattern_terminal(pattern: str) -> str:
    return _terminal(_as_whole_match(pattern))


def _terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def _as_whole_match(pattern: str) -> str:
    """A schema's `pattern` may match anywhere, unless it has anchors."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECES.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        pieces[: pieces[:1] == ["^"]] = [] if pieces[:1] == ["^"] else ["(?s:.*)"]
        if pieces[-1:] == ["$"]:
            pieces.pop()
        else:
            pieces.append("(?s:.*)")
    return "|".join(f"(?:{''.join(pieces)})" for pieces in branches)
