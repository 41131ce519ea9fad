"""Rewrites a JSON Schema's keywords for numbers and strings into forms that llguidance enforces."""

from typing import Any

from aioinfer.text.grammar.raw_strings import FORMAT_PATTERNS
from aioinfer.text.grammar.refusals import SchemaError, Strictness
from aioinfer.text.json_schema import Schema

MAX_PATTERN_CHARACTERS = 8192

MAX_EXACT_INTEGER = 2**53 - 1  # llguidance holds numbers as doubles
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
NUMBER_KEYWORDS = (*_BOUNDS, "multipleOf")
_ANY_STRING = {"binary", "password", "path", "file-path", "directory-path"}
_UUIDS = {"uuid": "[0-9a-fA-F]{4}-[0-9a-fA-F]"} | {
    f"uuid{version}": f"{version}[0-9a-fA-F]{{3}}-[89abAB]" for version in range(1, 9)
}
# llguidance has no look-ahead. These start the patterns of Pydantic's decimals and zod's email
# addresses, and each has an equivalent pattern.
_LOOK_AHEADS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^[^.]|^$",
    r"(?!.*\.\.)": r"^\.?(?:[^.]+\.?)*$",
}


def number_keywords(node: Schema, path: str, strictness: Strictness) -> Schema:
    """Return the numeric keywords of `node` that can be enforced."""
    keywords = {key: node[key] for key in NUMBER_KEYWORDS if key in node}
    for key, bound in list(keywords.items()):
        if is_number(bound) and abs(bound) > MAX_EXACT_INTEGER:
            # The limits of int64 and of doubles are common bounds, and can safely be tightened.
            if key in _BOUNDS and (bound < 0) == (key in _BOUNDS[:2]):
                keywords[key] = MAX_EXACT_INTEGER if bound > 0 else -MAX_EXACT_INTEGER
            else:
                strictness.refuse(f"`{key}` at {path} is beyond 2^53")
                del keywords[key]
    return strictness.checked(
        "integer" if node.get("type") == "integer" else "number", keywords, path
    )


def string_schemas(node: Schema, path: str, strictness: Strictness) -> list[Schema]:
    """Return schemas for `pattern` and `format`, all of which a string has to match."""
    parts: list[Schema] = []
    if "pattern" in node:
        if len(str(pattern := node["pattern"])) > MAX_PATTERN_CHARACTERS:
            raise SchemaError(f"`pattern` at {path} is over {MAX_PATTERN_CHARACTERS:,} long")
        for look_ahead, equivalent in _LOOK_AHEADS.items():
            if isinstance(pattern, str) and pattern.startswith(f"^{look_ahead}"):
                pattern = pattern.replace(look_ahead, "", 1)
                parts.append({"pattern": equivalent})
        parts.append(strictness.checked("string", {"pattern": pattern}, path))
    if "format" not in node or "string" not in str(node.get("type", "string")):
        return parts
    if (name := str(node["format"])) in FORMAT_PATTERNS:
        parts.append({"format": name})
    elif name in _UUIDS:
        digit = "[0-9a-fA-F]"
        uuid = f"^{digit}{{8}}-{digit}{{4}}-{_UUIDS[name]}{digit}{{3}}-{digit}{{12}}$"
        parts.append({"pattern": uuid})
    elif name not in _ANY_STRING and not parts:  # zod spells out its formats as patterns
        strictness.refuse(
            f"`format` {name[:50]!r} at {path} is not known (give a `pattern` with it)"
        )
    return parts


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER
