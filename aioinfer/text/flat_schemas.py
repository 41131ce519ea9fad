"""Rewrites a JSON Schema with only the keywords that hand-written templates follow."""

from collections.abc import Callable
from functools import reduce
from typing import Any
from urllib.parse import unquote

from msgspec import json

from aioinfer.text.formats import JSON

Schema = dict[str, Any]

MAX_GROWTH = 16
"""References that refer to others can make a schema grow exponentially when they are inlined."""

DEFINITIONS = ("$defs", "definitions")
COMBINERS = ("anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_DIRECT = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("if", "then", "else", "not", *COMBINERS),
)
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def map_subschemas(schema: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """`change` gets each schema directly inside this one, and the keyword that it stands under."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            changed[keyword] = {name: change(each, keyword) for name, each in value.items()}
        elif keyword in _DIRECT and isinstance(value, list):
            changed[keyword] = [change(each, keyword) for each in value]
        elif keyword in _DIRECT and isinstance(value, dict):
            changed[keyword] = change(value, keyword)
    return changed


def with_note(schema: Schema, note: str) -> Schema:
    description = schema.get("description")
    return schema | {"description": f"{description} {note}" if description else note}


def flatten(root: Schema) -> Schema:
    """References are inlined, and `allOf` is merged. A union that remains is a `oneOf`.

    Raises ValueError or LookupError if a reference cannot be followed, or makes too much.
    """
    room = MAX_GROWTH * len(json.encode(root))

    def flat(schema: Any, open_refs: tuple[str, ...]) -> Schema:
        nonlocal room
        if not isinstance(schema, dict):
            return {}
        own = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        own = map_subschemas(own, lambda each, _: flat(each, open_refs))
        parts = [*own.pop("allOf", ())]
        parts += (_union(own.pop(key)) for key in ("anyOf", "oneOf") if key in own)
        if ref := own.pop("$ref", None):
            target = _target(root, ref)
            room -= len(json.encode(target))
            if room < 0:
                raise ValueError("The schema grows too much.")
            parts.append(_repeat(target) if ref in open_refs else flat(target, (*open_refs, ref)))
        return _plain(reduce(_merged, [*parts, own]))

    return flat(root, ("#",))


def _target(root: Schema, ref: str) -> Any:
    target: Any = {"#": root}
    for step in unquote(ref).split("/"):
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _repeat(target: Schema) -> Schema:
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
    for keyword in ("oneOf", "enum"):  # offering too much is better than hiding a part
        if keyword in first and keyword in second:
            merged[keyword] = [*first[keyword], *second[keyword]]
    if "items" in first and "items" in second:
        merged["items"] = _merged(first["items"], second["items"])
    return merged


def _union(branches: list[Schema]) -> Schema:
    others = [branch for branch in branches if branch.get("type") != "null"]
    nullable = {"nullable": True} if len(others) < len(branches) else {}
    if len(others) <= 1:
        return others[0] | nullable if others else {"type": "null"}
    if all(branch.keys() == {"type"} and isinstance(branch["type"], str) for branch in others):
        return {"type": [branch["type"] for branch in others]} | nullable
    if all(branch.keys() == {"type", "enum"} and branch["type"] == "string" for branch in others):
        return reduce(_merged, others) | nullable
    return {"oneOf": others} | nullable


def _plain(schema: Schema) -> Schema:
    """Templates choose by `type` what else to show, and expect it to be one word."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    kinds = schema.get("type") or _implied_types(schema)
    if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        schema["nullable"] = True
        kinds = [kind for kind in kinds if kind != "null"]
    if kinds:
        schema["type"] = kinds[0] if isinstance(kinds, list) and len(kinds) == 1 else kinds
    if schema.get("type") == "object":  # or Gemma 4 shows the other keywords as properties
        schema.setdefault("properties", {})
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        note = f"Default: {JSON.spell(schema.pop('default'))}."  # gpt-oss adds it to a string
        return with_note(schema, note)
    return schema


def _implied_types(schema: Schema) -> list[str]:
    if "properties" in schema:
        return ["object"]
    if "items" in schema:
        return ["array"]
    names = (_TYPE_NAMES.get(type(value)) for value in schema.get("enum", ()))
    return [*dict.fromkeys(filter(None, names))]
