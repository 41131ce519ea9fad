"""Reads Qwen3-Coder's calls, whose values are bare text that the tool's schema gives a type."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from aioinfer.text.chat import Tool
from aioinfer.text.parser.json_calls import NAME
from aioinfer.text.parser.json_copy import WORDS, escaped
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, Reader, Reading

FUNCTION = "<function="

_PARAMETER = "<parameter="
_CLOSERS = ("\n</parameter>", "</parameter>")
_ENDS = (*_CLOSERS, "\n" + _PARAMETER, "\n</function>\n</tool_call>")  # a closer may be forgotten
_KEY = re.compile(r"[^<>\n]*")
_MAX_SCHEMAS = 64  # read for one value: references can form a loop
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def read_xml_call(
    reader: Reader, out: Output, tools: Mapping[str, Tool], is_marked: bool
) -> Reading[bool]:
    yield from reader.take(FUNCTION)
    name = yield from reader.span(NAME)
    if not name or not (is_marked or name in tools) or not (yield from reader.take(">")):
        return False
    reader.release()
    out.start_call(name)
    out.arguments("{")
    schema = tools[name].parameters if name in tools else None
    comma = ""
    while True:
        yield from reader.span(SPACE)
        if not (yield from reader.take(_PARAMETER)):
            break
        key = yield from reader.span(_KEY)
        if not (yield from reader.take(">")):
            break
        out.arguments(f'{comma}"{escaped(key)}": ')
        comma = ", "
        yield from _read_value(reader, out, _types_of(key, schema or {}))
    out.arguments("}")
    if (yield from reader.take("</function>")) or (yield from reader.peek()):
        out.end_call()
    return True


def _read_value(reader: Reader, out: Output, types: set[str]) -> Reading[None]:
    yield from reader.take("\n")
    if types == {"string"} or (types == {"string", "null"} and not (yield from _sees_null(reader))):
        out.arguments('"')
        end = yield from reader.copy_until(_ENDS, lambda text: out.arguments(escaped(text)))
        out.arguments('"')
    else:
        pieces: list[str] = []
        end = yield from reader.copy_until(_ENDS, pieces.append)
        out.arguments(_typed("".join(pieces), types))
    if end in _CLOSERS:
        yield from reader.take(end)


def _sees_null(reader: Reader) -> Reading[bool]:
    for word in ("null", "None"):
        for closer in _CLOSERS:
            if (yield from reader.sees(word + closer)):
                return True
    return False


def _typed(text: str, types: set[str]) -> str:
    """What is not of its type stays a string, for the tool to complain about."""
    value = WORDS.get(text.strip(), text.strip())
    try:
        found = _TYPES[type(orjson.loads(value))]
    except orjson.JSONDecodeError:
        found = set()
    return value if found and (not types or found & types) else f'"{escaped(text)}"'


def _types_of(key: str, parameters: dict[str, Any]) -> set[str]:
    """Empty where any type will do. The schema is a client's, and may have any shape."""
    if (schema := _within(parameters, ["properties", key])) is None:
        return {"string"}
    types: set[str] = set()
    schemas = [schema]
    for _ in range(_MAX_SCHEMAS):
        if not schemas:
            break
        if not isinstance(schema := schemas.pop(), dict):
            continue
        types.update(each for each in _listed(schema.get("type")) if isinstance(each, str))
        for value in [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
            types |= _TYPES.get(type(value), set())
        for union in ("anyOf", "oneOf", "allOf"):
            schemas += _listed(schema.get(union))
        if isinstance(reference := schema.get("$ref"), str):
            schemas.append(_within(parameters, reference[:1024].split("/")[1:]))
    return types


def _within(schema: Any, path: list[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_SCHEMAS] if isinstance(value, list) else [] if value is None else [value]
