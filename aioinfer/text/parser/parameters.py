"""Finds the type of an argument that is written as bare text, from the tool's schema."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import orjson

from aioinfer.text.json_schema import JSON_TYPES, items_of, resolve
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


class ValueSchema:
    """The schemas that describe one value in a tool's arguments.

    The tool's schema, `root`, is a client's, and may be invalid.
    """

    def __init__(self, schemas: list[Any], root: Any) -> None:
        self._root = root
        self._branches = list(_branches(schemas, root))
        self.is_described = any(schema is not None for schema in schemas)

    @classmethod
    def of(cls, parameters: Any) -> "ValueSchema":
        return cls([parameters], parameters)

    @property
    def names(self) -> set[str]:
        """The names of the properties that are declared."""
        return {name for each in self._branches for name in _properties(each)}

    @property
    def types(self) -> set[str]:
        """The value's JSON types, or none if any type will do."""
        types: set[str] = set()
        for schema in self._branches:
            types.update(each for each in _as_list(schema.get("type")) if isinstance(each, str))
            values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
            types.update(JSON_TYPES[type(value)] for value in values)
        return types

    def member(self, key: str | None) -> "ValueSchema":
        """Return the schemas of a property. A `key` of None stands for an undeclared one."""
        schemas = [_properties(each).get(key) for each in self._branches]
        if all(schema is None for schema in schemas):
            others = (each.get("additionalProperties") for each in self._branches)
            schemas = [schema for schema in others if isinstance(schema, dict)]
        return ValueSchema(schemas + self._parts_of_constants(dict, key), self._root)

    def item(self, index: int) -> "ValueSchema":
        """Return the schemas of an array's item."""
        schemas = []
        for first, rest in map(items_of, self._branches):
            schemas.append(first[index] if isinstance(first, list) and first[index:] else rest)
        return ValueSchema(schemas + self._parts_of_constants(list, index), self._root)

    def _parts_of_constants(self, kind: type[Any], at: Any) -> list[Any]:
        """Return a schema for the part `at` of each object or array in a `const` or an `enum`."""
        parts = []
        for schema in self._branches:
            for value in (schema.get("const"), *_as_list(schema.get("enum"))):
                with suppress(LookupError):
                    if isinstance(value, kind):
                        parts.append({"const": value[at]})
        return parts


def names_of(parameters: Any) -> set[str]:
    """Return the names of the parameters that a tool's schema declares."""
    return ValueSchema.of(parameters).names


def types_of(key: str | None, parameters: Any) -> set[str]:
    """Return the JSON types of the parameter `key`, which is a string if no schema describes it."""
    schema = ValueSchema.of(parameters).member(key)
    return schema.types if schema.is_described else {"string"}


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas, and those that they include through unions and references."""
    schemas = schemas.copy()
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
