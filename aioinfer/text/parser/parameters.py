"""Gives a type to an argument that is bare text, by the tool's schema."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from aioinfer.text.formats import PYTHON
from aioinfer.text.parser.literals import WORDS, copy_value, escaped
from aioinfer.text.parser.reader import SPACES, Reader, Reading, read_whole

JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}

_MAX_SCHEMAS = 64  # read for one value: references can form a loop


def as_json(text: str, types: set[str]) -> str:
    """What is not of its type stays a string, for the tool to complain about."""
    value = text.strip(SPACES)
    value = WORDS.get(value, value)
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
    """The parameters that a tool declares."""
    tables = (each.get("properties") for each in _branches([parameters], parameters))
    return {name for table in tables if isinstance(table, dict) for name in table}


def types_of(key: str | None, parameters: Any) -> set[str]:
    """Empty where any type will do. The schema is a client's, and may have any shape."""
    objects = list(_branches([parameters], parameters))
    schemas = [_within(each, ["properties", key]) for each in objects]
    if all(schema is None for schema in schemas):
        schemas = [x for each in objects if isinstance(x := each.get("additionalProperties"), dict)]
        if not schemas:
            return {"string"}
    types: set[str] = set()
    for schema in _branches(schemas, parameters):
        types.update(each for each in _listed(schema.get("type")) if isinstance(each, str))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types.update(JSON_TYPES[type(value)] for value in values)
    return types


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """These, and all that they are made of by unions and references."""
    for schema in islice(schemas, _MAX_SCHEMAS):  # which grows meanwhile
        if isinstance(schema, dict):
            yield schema
            for union in ("anyOf", "oneOf", "allOf"):
                schemas += _listed(schema.get(union))
            if isinstance(reference := schema.get("$ref"), str):
                schemas.append(_within(root, [*reference[:1024].split("/")[1:]]))


def _within(schema: Any, path: list[str | None]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_SCHEMAS] if isinstance(value, list) else [] if value is None else [value]
