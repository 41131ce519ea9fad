"""Reads the calls of any format, by its description. Each reader returns whether it found one."""

import re
from collections.abc import Iterable, Mapping

import orjson

from aioinfer.text.chat import Tool
from aioinfer.text.formats import JSON, Literals, Tags, ToolFormat, split_fields, words_of
from aioinfer.text.parser.literals import copy_key, copy_string, copy_value
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, SPACES, Reader, Reading, read_whole
from aioinfer.text.parser.tags import read_tags

_NAME = re.compile(r"[-\w.:/]*")
_NAME_BEFORE_COLON = re.compile(r"[-\w./]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")
_BETWEEN_MEMBERS = re.compile(f"[{SPACES},]*")
_AFTER_CALL = re.compile(f"[{SPACES}}},;]*")


class CallReader:
    def __init__(self, reader: Reader, out: Output, tools: Mapping[str, Tool]) -> None:
        self._reader = reader
        self._out = out
        self._tools = tools

    def read_any(self, forms: Iterable[ToolFormat]) -> Reading[str | None]:
        """Calls in the first of the forms that fits. If none does, return what seemed to be one."""
        reader = self._reader
        with reader.keeping() as start:
            furthest = start
            for form in forms:
                if (yield from self._read_section(form)):
                    return None
                furthest = max(furthest, reader.position)
                reader.rewind(start)
        return reader.take_to(furthest)

    def _read_section(self, form: ToolFormat) -> Reading[bool]:
        reader = self._reader
        head, _, tail = split_fields(form.section)
        found = (yield from reader.take_words(head)) and (yield from self._read_call(form))
        if not found:
            return False
        while found and form.has_section:
            yield from reader.span(_AFTER_CALL)
            with reader.keeping() as start:
                if not ((found := (yield from self._read_call(form))) or reader.is_cut_here):
                    reader.rewind(start)
        yield from self._skip_words(tail)
        return True

    def _read_call(self, form: ToolFormat) -> Reading[bool]:
        reader = self._reader
        *pieces, _, tail = split_fields(form.call)
        name = ""
        for at, piece in enumerate(pieces):
            if at % 2 == 0:
                if not (yield from reader.take_words(piece)):
                    return False
                yield from reader.span(SPACE)
            elif piece == "name":
                name = yield from self._read_name(pieces[at + 1])
            else:
                yield from reader.span(_NAME)
        if "{object}" in form.call:
            if not (yield from self._read_objects(form)):
                return False
        elif (yield from self._is_call(form, name, is_marked=bool(pieces[-1].strip()))):
            self._out.start_call(name)
            yield from self._read_arguments(form, name)
        else:
            return False
        if not isinstance(form.arguments, Tags):
            yield from reader.span(_AFTER_CALL)
        yield from self._skip_words(tail)
        return True

    def _read_name(self, following: str) -> Reading[str]:
        usual = _NAME_BEFORE_COLON if following.startswith(":") else _NAME
        unusual = (name for name in self._tools if not usual.fullmatch(name))
        for name in sorted(unusual, key=len, reverse=True):
            if (yield from self._reader.take(name)):
                return name
        return (yield from self._reader.span(usual))

    def _is_call(self, form: ToolFormat, name: str, is_marked: bool) -> Reading[bool]:
        """With no mark after it, any word may seem a name, so arguments have to follow."""
        if not name or (form.known_names and name not in self._tools):
            return False
        if is_marked:
            return True
        if not isinstance(form.arguments, Tags):
            return (yield from self._reader.sees(form.arguments.brackets[0]))
        for text in split_fields(form.arguments.argument)[0], split_fields(form.call)[-1]:
            with self._reader.keeping() as start:
                found = yield from self._reader.take_words(text)
                if found or not self._reader.is_cut_here:
                    self._reader.rewind(start)
            if found:
                return True
        return False

    def _read_arguments(self, form: ToolFormat, name: str) -> Reading[None]:
        reader, out = self._reader, self._out
        if isinstance(form.arguments, Tags):
            parameters = self._tools[name].parameters if name in self._tools else None
            yield from read_tags(reader, out, form, parameters)
        elif (first := (yield from reader.peek())) == form.arguments.brackets[0]:
            yield from _copy_arguments(reader, out, form.arguments)
        elif first == '"':
            yield from read_json_arguments(reader, out)
        else:
            yield from _end_without_arguments(reader, out)

    def _read_objects(self, form: ToolFormat) -> Reading[bool]:
        """Models also put several where one belongs, in a list or not."""
        reader = self._reader
        is_list = not form.bare and (yield from reader.take("["))
        yield from reader.span(SPACE)
        if not (found := (yield from self._read_object(form))):
            return False
        while found:
            yield from reader.span(_AFTER_CALL)
            with reader.keeping() as start:
                if not ((found := (yield from self._read_object(form))) or reader.is_cut_here):
                    reader.rewind(start)
        if is_list:
            yield from reader.take("]")
        return True

    def _read_object(self, form: ToolFormat) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`.

        With no mark before it, it may as well be ordinary JSON, and a name does not yet tell.
        """
        reader, out, is_doubtful = self._reader, self._out, form.known_names
        name_key, argument_keys = form.object_keys[0], (form.object_keys[1], *_ARGUMENT_KEYS)
        name, early = "", None
        if not (yield from reader.take("{")):
            return False
        while (key := (yield from _next_key(reader))) is not None:
            if key == name_key and not name:
                name = yield from _string(reader)
                if not name or (is_doubtful and name not in self._tools):
                    return False
                if not is_doubtful or early is not None:
                    out.start_call(name)
                if early is not None:
                    break
            elif key in argument_keys and name:
                break
            elif key in argument_keys:
                if (early := (yield from _value(reader))) is None:
                    return False
            elif is_doubtful and key not in _OTHER_KEYS:
                return False
            elif (yield from _value(reader)) is None:
                break
        if not name:
            return False
        if is_doubtful and early is None:
            if key not in argument_keys and not (yield from reader.sees("}")):
                return False
            out.start_call(name)

        if early is not None:
            _write_arguments(early, out)
        elif key not in argument_keys:
            yield from _end_without_arguments(reader, out)
        elif not (yield from read_json_arguments(reader, out)):
            return True
        while (yield from _next_key(reader)) is not None:  # such as Mistral's "id"
            if (yield from _value(reader)) is None:
                break
        return True

    def _skip_words(self, text: str) -> Reading[None]:
        """Closing marks, of which a model may forget any."""
        for word in words_of(text):
            yield from self._reader.take_words(word)


def read_json_arguments(reader: Reader, out: Output) -> Reading[bool]:
    """Return whether they were well-formed. From where they are not, the rest is text."""
    if not (yield from reader.sees("{")):
        if (value := (yield from _value(reader))) is None:
            yield from _end_without_arguments(reader, out)
        else:
            _write_arguments(value, out)
        return value is not None
    return (yield from _copy_arguments(reader, out, JSON))


def _copy_arguments(reader: Reader, out: Output, syntax: Literals) -> Reading[bool]:
    left_out = yield from copy_value(reader, out.arguments, syntax, is_arguments=True)
    if left_out is not None and syntax.raw_quote:
        yield from reader.take(syntax.raw_quote)  # if the reply was cut inside one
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
