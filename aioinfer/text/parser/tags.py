"""Reads arguments that are bare text between tags, to which the tool's schema gives a type."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from aioinfer.text.formats import CDATA, PYTHON, Tags, ToolFormat, split_fields, words_of
from aioinfer.text.parser.literals import WORDS, copy_value, escaped
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, SPACES, Reader, Reading, read_whole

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


def read_tags(reader: Reader, out: Output, form: ToolFormat, parameters: Any) -> Reading[None]:
    tags = form.arguments
    assert isinstance(tags, Tags)
    opener, _, after_key, *rest = split_fields(tags.argument)
    before_value = rest[1] if rest[0] == "is_string" else after_key
    closer = "".join(words_of(split_fields(form.call)[-1])[:1])
    out.arguments("{")
    comma = ""
    while True:
        yield from reader.span(SPACE)
        if (closer and (yield from reader.sees(closer))) or not (
            yield from reader.take_words(opener)
        ):
            break
        key, _ = yield from reader.span_until((tags.key_closer, "\n"))
        if not (yield from reader.take_words(after_key)):
            break
        types = types_of(key, parameters)
        if rest[0] == "is_string":
            flag, _ = yield from reader.span_until((words_of(before_value)[0], "\n"))
            types = {"string"} if flag == "true" else set(JSON_TYPES.values()) - {"string"}
            if not (yield from reader.take_words(before_value)):
                break
        yield from reader.take(before_value[len(before_value.rstrip()) :])
        out.arguments(f'{comma}"{escaped(key)}": ')
        comma = ", "
        yield from _read_value(reader, out, form, types)
    out.arguments("}")
    if (closer and (yield from reader.take(closer))) or (yield from reader.peek()):
        out.end_call()


def _read_value(reader: Reader, out: Output, form: ToolFormat, types: set[str]) -> Reading[None]:
    tags = form.arguments
    assert isinstance(tags, Tags)
    ends = form.value_ends
    closers = ends[:2]
    if is_cdata := tags.cdata and (yield from reader.take(CDATA[0])):
        closers = ends = (CDATA[1] + tags.closer,)
    if (
        is_cdata
        or types == {"string"}
        or (types == {"string", "null"} and not (yield from _sees_null(reader, closers)))
    ):
        out.arguments('"')
        end = yield from reader.copy_until(ends, lambda text: out.arguments(escaped(text)))
        out.arguments('"')
    else:
        text, end = yield from reader.span_until(ends)
        out.arguments(as_json(text, types))
    if end in closers:
        yield from reader.take(end)


def _sees_null(reader: Reader, closers: tuple[str, ...]) -> Reading[bool]:
    for word in ("null", "None"):
        for closer in closers:
            if (yield from reader.sees(word + closer)):
                return True
    return False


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
    is_whole = (yield from copy_value(reader, pieces.append, PYTHON)) is None
    return "".join(pieces) if is_whole and not (yield from reader.peek()) else None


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
