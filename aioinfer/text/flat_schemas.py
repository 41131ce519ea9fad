"""Flattens a JSON Schema, for chat templates that follow only a few of its keywords."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from msgspec import json

from aioinfer.text.json_schema import JSON_TYPES, Schema, resolve
from aioinfer.text.syntax import JSON

MAX_GROWTH = 16
"""How many times its own size a schema may inline. Nested references can grow exponentially."""

DEFINITIONS = ("$defs", "definitions")
COMBINERS = ("anyOf", "oneOf", "allOf")
_MAPPING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_SUBSCHEMA_KEYWORDS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("if", "then", "else", "not", *COMBINERS),
)


def map_subschemas(schema: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """Return a copy with `change(subschema, keyword)` in place of each direct subschema."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            changed[keyword] = {name: change(each, keyword) for name, each in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, list):
            changed[keyword] = [change(each, keyword) for each in value]
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            changed[keyword] = change(value, keyword)
    return changed


def with_note(schema: Schema, note: str) -> Schema:
    """Return a copy with `note` appended to the description."""
    description = schema.get("description")
    return schema | {"description": f"{description} {note}" if description else note}


def flatten(root: Schema) -> Schema:
    """Inline references and merge `allOf`. A union that remains becomes a `oneOf`.

    Raises ValueError if a reference cannot be resolved, or the schema grows too
    much.
    """
    bytes_left = MAX_GROWTH * len(json.encode(root))

    def flat(schema: Any, open_refs: tuple[str, ...]) -> Schema:
        nonlocal bytes_left
        if not isinstance(schema, dict):
            return {}
        own = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        own = map_subschemas(own, lambda each, _: flat(each, open_refs))
        parts = [*own.pop("allOf", ())]
        parts += (_union(own.pop(key)) for key in ("anyOf", "oneOf") if key in own)
        if ref := own.pop("$ref", None):
            if (target := resolve(root, ref)) is None:
                raise ValueError("A reference does not point into the schema.")
            bytes_left -= len(json.encode(target))
            if bytes_left < 0:
                raise ValueError("The schema grows too much.")
            parts.append(
                _recursion_stub(target) if ref in open_refs else flat(target, (*open_refs, ref))
            )
        return _with_simple_type(reduce(_merged, [*parts, own]))

    return flat(root, ("#",))


def _recursion_stub(target: Schema) -> Schema:
    """Return what is shown in place of a reference that would inline itself for ever."""
    kind = target.get("type", "object")
    return {"type": kind, "description": "Has the same form as a value that it is part of."}


def _merged(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        earlier = first["properties"]
        later = {key: _merged(earlier.get(key, {}), x) for key, x in second["properties"].items()}
        merged["properties"] = earlier | later
    if "required" in first and "required" in second:
        merged["required"] = [*dict.fromkeys([*first["required"], *second["required"]])]
    for keyword in ("oneOf", "enum"):  # showing too many options is better than hiding one
        if keyword in first and keyword in second:
            merged[keyword] = [*first[keyword], *second[keyword]]
    if "items" in first and "items" in second:
        merged["items"] = _merged(first["items"], second["items"])
    return merged


def _union(branches: list[Schema]) -> Schema:
    """Simplify a union: `null` becomes `nullable`, and plain types or string enums are merged."""
    others = [branch for branch in branches if branch.get("type") != "null"]
    nullable = {"nullable": True} if len(others) < len(branches) else {}
    if len(others) <= 1:
        return others[0] | nullable if others else {"type": "null"}
    if all(branch.keys() == {"type"} and isinstance(branch["type"], str) for branch in others):
        return {"type": [branch["type"] for branch in others]} | nullable
    if all(branch.keys() == {"type", "enum"} and branch["type"] == "string" for branch in others):
        return reduce(_merged, others) | nullable
    return {"oneOf": others} | nullable


def _with_simple_type(schema: Schema) -> Schema:
    """Give a schema a single `type` if possible, since templates choose what to show by it."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    kinds = schema.get("type") or _implied_types(schema)
    if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        schema["nullable"] = True
        kinds = [kind for kind in kinds if kind != "null"]
    if kinds:
        schema["type"] = kinds[0] if isinstance(kinds, list) and len(kinds) == 1 else kinds
    # Without `properties`, Gemma 4's template shows the other keywords as properties.
    if schema.get("type") == "object":
        schema.setdefault("properties", {})
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        # The gpt-oss template concatenates this default with a string, which would fail.
        note = f"Default: {JSON.spell(schema.pop('default'))}."
        return with_note(schema, note)
    return schema


def _implied_types(schema: Schema) -> list[str]:
    if "properties" in schema:
        return ["object"]
    if "items" in schema:
        return ["array"]
    scalars = (value for value in schema.get("enum", ()) if not isinstance(value, dict | list))
    return [*dict.fromkeys(JSON_TYPES[type(value)] for value in scalars)]
