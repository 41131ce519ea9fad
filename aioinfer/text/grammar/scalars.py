"""A JSON Schema's keywords for numbers and strings, in forms that llguidance enforces."""

from typing import Any

from aioinfer.text.grammar.constraints import Schema
from aioinfer.text.grammar.refusals import Judge, SchemaError

MAX_PATTERN_CHARACTERS = 8192

_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_ANY_STRING = {"binary", "password", "path", "file-path", "directory-path"}
_UUIDS = {"uuid": "[0-9a-fA-F]{4}-[0-9a-fA-F]"} | {
    f"uuid{version}": f"{version}[0-9a-fA-F]{{3}}-[89abAB]" for version in range(1, 9)
}
# llguidance has no look-ahead. These start Pydantic's decimals and zod's email addresses.
_LOOK_AHEADS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^[^.]|^$",
    r"(?!.*\.\.)": r"^\.?(?:[^.]+\.?)*$",
}


def number_keywords(node: Schema, at: str, judge: Judge) -> Schema:
    keywords = {key: node[key] for key in (*_BOUNDS, "multipleOf") if key in node}
    for key, bound in list(keywords.items()):
        if is_number(bound) and abs(bound) > _EXACT:
            # The limits of int64 and of doubles are common, and may safely move inwards.
            if key in _BOUNDS and (bound < 0) == (key in _BOUNDS[:2]):
                keywords[key] = _EXACT if bound > 0 else -_EXACT
            else:
                judge.refuse(f"`{key}` at {at} is beyond 2^53")
                del keywords[key]
    return judge.tried("integer" if node.get("type") == "integer" else "number", keywords, at)


def string_schemas(node: Schema, at: str, judge: Judge) -> list[Schema]:
    """A string has to match all of them."""
    parts: list[Schema] = []
    if "pattern" in node:
        if len(str(pattern := node["pattern"])) > MAX_PATTERN_CHARACTERS:
            raise SchemaError(f"`pattern` at {at} is over {MAX_PATTERN_CHARACTERS:,} long")
        for look_ahead, same in _LOOK_AHEADS.items():
            if isinstance(pattern, str) and pattern.startswith(f"^{look_ahead}"):
                pattern = pattern.replace(look_ahead, "", 1)
                parts.append({"pattern": same})
        parts.append(judge.tried("string", {"pattern": pattern}, at))
    if "format" not in node or "string" not in str(node.get("type", "string")):
        return parts
    if (name := str(node["format"])) in _FORMATS:
        parts.append({"format": name})
    elif name in _UUIDS:
        digit = "[0-9a-fA-F]"
        uuid = f"^{digit}{{8}}-{digit}{{4}}-{_UUIDS[name]}{digit}{{3}}-{digit}{{12}}$"
        parts.append({"pattern": uuid})
    elif name not in _ANY_STRING and not parts:  # zod spells out its formats as patterns
        judge.refuse(f"`format` {name[:50]!r} at {at} is not known (give a `pattern` with it)")
    return parts


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT
