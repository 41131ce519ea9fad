"""Reads a call whose arguments are JSON. Each reader returns whether it found a call."""

import re
from collections.abc import Container

import orjson

from aioinfer.text.formats import ARGUMENTS_MARK, ID_MARK
from aioinfer.text.parser.json_copy import copy_key, copy_string, copy_value
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, SPACES, Reader, Reading, read_whole

NAME = re.compile(r"[-\w.:/]*")

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")
_BETWEEN_MEMBERS = re.compile(f"[{SPACES},]*")


def read_object_call(reader: Reader, out: Output, only: Container[str] | None) -> Reading[bool]:
    """`{"name": ..., "arguments": ...}`. With no mark before it, `only` has the names it may bear.

    Such a reply may as well be ordinary JSON, so a name alone does not yet make it a call.
    """
    name, early = "", None
    yield from reader.take("{")
    while (key := (yield from _next_key(reader))) is not None:
        if key == "name" and not name:
            name = yield from _string(reader)
            if not name or (only is not None and name not in only):
                return False
            if only is None or early is not None:
                out.start_call(name)
            if early is not None:
                break
        elif key in _ARGUMENT_KEYS and name:
            break
        elif key in _ARGUMENT_KEYS:
            if (early := (yield from _value(reader))) is None:
                return False
        elif only is not None and key not in _OTHER_KEYS:
            return False
        elif (yield from _value(reader)) is None:
            break
    if not name:
        return False
    if only is not None and early is None:
        if key not in _ARGUMENT_KEYS and not (yield from reader.sees("}")):
            return False
        out.start_call(name)

    reader.release()
    if early is not None:
        _write_arguments(early, out)
    elif key not in _ARGUMENT_KEYS:
        yield from _end_without_arguments(reader, out)
    elif not (yield from _read_arguments(reader, out)):
        return True
    while (yield from _next_key(reader)) is not None and (yield from _value(reader)) is not None:
        pass  # such as Mistral's "id"
    return True


def read_named_call(reader: Reader, out: Output) -> Reading[bool]:
    """`name[ARGS]{...}`, perhaps with `[CALL_ID]id` after the name."""
    name = yield from reader.span(NAME)
    if (yield from reader.take(ID_MARK)):
        yield from reader.span(NAME)
    if not name or not ((yield from reader.take(ARGUMENTS_MARK)) or (yield from reader.sees("{"))):
        return False
    reader.release()
    out.start_call(name)
    yield from reader.span(SPACE)
    if (yield from reader.peek()) in ("{", '"'):
        yield from _read_arguments(reader, out)
    else:
        yield from _end_without_arguments(reader, out)
    return True


def _read_arguments(reader: Reader, out: Output) -> Reading[bool]:
    """Return whether they were well-formed. From where they are not, the rest is text."""
    if not (yield from reader.sees("{")):
        if (value := (yield from _value(reader))) is None:
            yield from _end_without_arguments(reader, out)
        else:
            _write_arguments(value, out)
        return value is not None
    left_out = yield from copy_value(reader, out.arguments)
    if left_out is None or (yield from reader.peek()):
        out.end_call()
        out.prose(left_out or "")
    return left_out is None


def _end_without_arguments(reader: Reader, out: Output) -> Reading[None]:
    out.arguments("{}")
    if (yield from reader.peek()):  # or else the reply was cut before them
        out.end_call()


def _write_arguments(value: str, out: Output) -> None:
    """`value` is valid JSON: an object, a string that holds one, or something else."""
    text = _decoded(value).strip(SPACES) if value.startswith('"') else value
    arguments = read_whole(text, _value) if text.startswith("{") else None
    out.arguments(arguments or "{}")
    out.end_call()
    if arguments is None and text not in ("null", "[]"):
        out.prose(text)


def _next_key(reader: Reader) -> Reading[str | None]:
    yield from reader.span(_BETWEEN_MEMBERS)
    pieces: list[str] = []
    if not (yield from copy_key(reader, pieces)):
        return None
    return _decoded("".join(pieces).rstrip(SPACES + ":"))


def _value(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from reader.sees('"')):
        is_whole = yield from copy_string(reader, pieces.append)
    else:
        is_whole = (yield from copy_value(reader, pieces.append)) is None
    return "".join(pieces) if is_whole else None


def _string(reader: Reader) -> Reading[str]:
    value = yield from _value(reader)
    return _decoded(value) if value and value.startswith('"') else ""


def _decoded(string: str) -> str:
    try:
        return str(orjson.loads(string))
    except orjson.JSONDecodeError:  # half of a surrogate pair, which could not be sent on
        return ""
