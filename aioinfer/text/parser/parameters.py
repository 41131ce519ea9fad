"""Finds the type of an argument that is written as bare text, from the tool's schema."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from aioinfer.text.json_schema import JSON_TYPES, resolve
from aioinfer.text.parser.literals import CONSTANTS, copy_value, escaped
from aioinfer.text.parser.reader import SPACES, Reader, Reading, read_whole
from aioinfer.text.syntax import PYTHON

MAX_SUBSCHEMAS = 64
"""The number of subschemas that are read for one value, since references can form a loop."""


def as_json(text: str, types: set[str]) -> str:
    """Convert bare text to JSON of one of `types`, or of any type if there are none.

    Text that fits none of the types stays a string, for the tool to refuse.
    """
    value = text.strip(SPACES)
    value = CONSTANTS.get(value, value)
    try:
        parsed = orjson.loads(value)
    except orjson.JSONDecodeError:  # some templates print lists and objects as Python does
        if {"[": "array", "{": "object"}.get(value[:1]) in types:
            return read_whole(value, _python_literal) or f'"{escaped(text)}"'
    else:
        found = {JSON_TYPES[type(parsed)]} - {"string"}
        if found & {"integer", "number"}:
            found = {"number", "integer"} if parsed == int(parsed) else {"number"}
        if found and (not types or found & types):
            return value
    return f'"{escaped(text)}"'


def _python_literal(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    is_whole = yield from copy_value(reader, pieces.append, PYTHON)
    return "".join(pieces) if is_whole and not (yield from reader.peek()) else None


def names_of(parameters: Any) -> set[str]:
    """Return the names of the parameters that a tool's schema declares."""
    return {name for each in _branches([parameters], parameters) for name in _properties(each)}


def types_of(key: str | None, parameters: Any) -> set[str]:
    """Return the JSON types of the parameter `key`, or none if any type will do.

    A `key` of None stands for an undeclared parameter. The schema is a client's, and may be
    invalid.
    """
    objects = list(_branches([parameters], parameters))
    schemas = [_properties(each).get(key) for each in objects]
    if all(schema is None for schema in schemas):
        schemas = [x for each in objects if isinstance(x := each.get("additionalProperties"), dict)]
        if not schemas:
            return {"string"}
    types: set[str] = set()
    for schema in _branches(schemas, parameters):
        types.update(each for each in _as_list(schema.get("type")) if isinstance(each, str))
        values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
        types.update(JSON_TYPES[type(value)] for value in values)
    return types


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas, and those that they include through unions and references."""
    for schema in islice(schemas, MAX_SUBSCHEMAS):  # the loop appends to `schemas`
        if isinstance(schema, dict):
            yield schema
            for union in ("anyOf", "oneOf", "allOf"):
                schemas += _as_list(schema.get(union))
            if isinstance(reference := schema.get("$ref"), str):
                schemas.append(resolve(root, reference[:1024]))


def _properties(schema: dict[str, Any]) -> dict[Any, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value[:MAX_SUBSCHEMAS]
    return [] if value is None else [value]
