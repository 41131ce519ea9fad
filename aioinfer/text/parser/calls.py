"""Reads the calls of any format, by its description. Each reader returns whether it found one.

A call starts only once its arguments do, so what is damaged before them stays text. What is
damaged later raises `DamagedCallError`.
"""

import re
from collections.abc import Iterable, Mapping

import orjson

from aioinfer.text.chat import Tool
from aioinfer.text.formats import Literals, Tags, ToolFormat, split_fields, words_of
from aioinfer.text.parser.literals import copy_key, copy_string, copy_value
from aioinfer.text.parser.output import DamagedCallError, Output
from aioinfer.text.parser.parameters import names_of
from aioinfer.text.parser.reader import SPACE, SPACES, Reader, Reading, read_whole
from aioinfer.text.parser.tags import TagReader, sees_arguments

_NAME = re.compile(r"[-\w.:/]*")
_NAME_BEFORE_COLON = re.compile(r"[-\w./]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")
_BETWEEN_MEMBERS = re.compile(f"[{SPACES},]*")
_AFTER_CALL = re.compile(f"[{SPACES}}},;]*")


class CallReader:
    def __init__(
        self, reader: Reader, out: Output, tools: Mapping[str, Tool], has_grammar: bool
    ) -> None:
        self.is_closed = True
        """No closing mark was missing."""
        self._reader = reader
        self._out = out
        self._tools = tools
        self._has_grammar = has_grammar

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

    def read_arguments(self, form: ToolFormat, name: str, is_alone: bool = False) -> Reading[bool]:
        """Read a call that has its name, up to its closing marks. `is_alone` allows no prose."""
        reader, out = self._reader, self._out
        if isinstance(form.arguments, Tags):
            if not (yield from sees_arguments(reader, form)):
                return False
            out.start_call(name)
            tool = self._tools.get(name)
            parameters = tool.parameters if tool else None
            yield from TagReader(reader, out, form, parameters, self._has_grammar).read()
            out.end_call()
            return True
        if (first := (yield from reader.peek())) == form.arguments.brackets[0]:
            yield from self._copy_arguments(name, form.arguments)
        elif first == '"' and (arguments := (yield from _read_object_value(reader))):
            self._start_call(name, arguments)
        elif first == '"' or name not in self._tools or self._declared(name):
            return False
        elif (yield from self._sees_next_mark(form)) or not (first or reader.is_cut):
            self._start_call(name, "{}")
        else:
            return False
        yield from self._end_call(form, is_alone)
        return True

    def _read_section(self, form: ToolFormat) -> Reading[bool]:
        reader = self._reader
        head, _, tail = split_fields(form.section)
        found = (yield from reader.take_words(head)) and (yield from self._read_call(form))
        if not found:
            return False
        while found and form.has_section:
            yield from reader.span(_AFTER_CALL)
            found = yield from reader.attempt(self._read_call(form))
        yield from self._skip_closers(form, tail)
        return True

    def _read_call(self, form: ToolFormat) -> Reading[bool]:
        if "{object}" in form.call:
            head = split_fields(form.call)[0]
            found = (yield from self._reader.take_words(head)) and (
                yield from self._read_objects(form)
            )
        elif name := (yield from self._read_head(form)):
            found = yield from self.read_arguments(form, name)
        else:
            found = False
        if found:
            yield from self._skip_closers(form, split_fields(form.call)[-1])
        return found

    def _read_head(self, form: ToolFormat) -> Reading[str]:
        """Return the tool's name. An offered tool's call may lack one mark after its opener."""
        reader = self._reader
        pieces = split_fields(form.call)[:-2]
        if not form.has_section and not (yield from reader.look(reader.take_words(form.opener))):
            return ""
        name, num_missing = "", 0
        for at, piece in enumerate(pieces):
            if at % 2 == 0:
                for word in words_of(piece):
                    num_missing += not (yield from reader.attempt(reader.take_words(word)))
                if num_missing > (0 if form.known_names else 1):
                    return ""
                yield from reader.span(SPACE)
            elif piece == "name":
                if not (name := (yield from self._read_name(form, pieces[at + 1]))):
                    return ""
            else:
                yield from reader.span(_NAME)
        return name if not num_missing or name in self._tools else ""

    def _read_name(self, form: ToolFormat, following: str) -> Reading[str]:
        """Where only offered names count, no other word is waited for."""
        usual = _NAME_BEFORE_COLON if following.startswith(":") else _NAME
        first = yield from self._reader.peek()
        names = (name for name in self._tools if name[:1] == first)
        listed = (name for name in names if form.known_names or not usual.fullmatch(name))
        for name in sorted(listed, key=len, reverse=True):
            if (yield from self._reader.take(name, or_spelled=True)):
                return name
        return "" if form.known_names else (yield from self._reader.span(usual))

    def _read_objects(self, form: ToolFormat) -> Reading[bool]:
        """Models also put several where one belongs, in a list or not."""
        reader = self._reader
        yield from reader.span(SPACE)
        is_list = not form.bare and (yield from reader.take("["))
        yield from reader.span(SPACE)
        if not (yield from self._read_object(form, is_list)):
            return False
        while (yield from reader.attempt(self._read_object(form, is_list))):
            pass
        if is_list:
            yield from reader.take("]")
        return True

    def _read_object(self, form: ToolFormat, is_listed: bool) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`.

        With no mark before it, it may as well be ordinary JSON, and a name does not yet tell.
        """
        reader = self._reader
        assert isinstance(form.arguments, Literals)
        name_key, argument_keys = form.object_keys[0], (form.object_keys[1], *_ARGUMENT_KEYS)
        name = ""
        arguments = ""  # if they came before the name, or not as an object
        last = ""  # of arguments that were copied as they came
        others: set[str] = set()
        if not (yield from reader.take("{")):
            return False
        is_well_formed = True
        while is_well_formed and (key := (yield from _next_key(reader))) is not None:
            if key == name_key and not name:
                name = yield from _string(reader)
                is_well_formed = name in self._tools if form.known_names else bool(name)
            elif key not in argument_keys or arguments or last:
                others.add(key)
                is_possible = key in _OTHER_KEYS or not form.known_names
                is_well_formed = is_possible and (yield from _value(reader)) is not None
            elif name and (yield from reader.has_vision("{")):
                last = yield from self._copy_arguments(name, form.arguments)
            else:
                arguments = yield from _read_object_value(reader)
                is_well_formed = bool(arguments)
        is_closed = is_well_formed and (yield from reader.take("}"))
        if last:
            # With a brace missing, the last members of a nested object could be its parent's.
            is_plain = is_closed or (is_well_formed and last != "}")
            if not is_plain or self._may_be_arguments(others - {*_OTHER_KEYS}, name):
                raise DamagedCallError
        else:
            harmless = {*_OTHER_KEYS} if arguments else {*_OTHER_KEYS} - self._declared(name)
            if not (is_closed and name and others <= harmless):
                return False
            self._start_call(name, arguments or "{}")
        if is_listed and (yield from reader.look(reader.take_words("]"))):
            yield from reader.span(SPACE)
            self._out.end_call()
        else:
            yield from self._end_call(form)
        return True

    def _declared(self, name: str) -> set[str]:
        return names_of(self._tools[name].parameters) if name in self._tools else set()

    def _may_be_arguments(self, keys: set[str], name: str) -> bool:
        """Whether keys beside a call's arguments may have been meant as more of them."""
        if not keys:
            return False
        declared = self._declared(name)
        return not declared or not keys.isdisjoint({*declared, *_ARGUMENT_KEYS})

    def _start_call(self, name: str, arguments: str) -> None:
        self._out.start_call(name)
        self._out.arguments(arguments.removesuffix("}"))

    def _copy_arguments(self, name: str, syntax: Literals) -> Reading[str]:
        """Start a call, and return the last piece inside its brackets."""
        reader = self._reader
        self._out.start_call(name)
        last = yield from copy_value(reader, self._out.arguments, syntax, is_arguments=True)
        if last and (yield from reader.take(syntax.brackets[1])):
            return last
        if last not in ("", "}") and (
            yield from reader.has_vision("</")
        ):  # only the bracket is missing
            return last
        raise DamagedCallError

    def _end_call(self, form: ToolFormat, is_alone: bool = False) -> Reading[None]:
        """A quote or a bracket that was lost can close the arguments early, and leave a rest."""
        reader = self._reader
        yield from reader.span(_AFTER_CALL)
        if not (self._has_grammar or (yield from self._sees_next_mark(form))):
            first = yield from reader.peek()
            if first in ('"', "'") or (first and is_alone):
                raise DamagedCallError
            if form.closers:  # without which only prose follows
                with reader.keeping() as start:
                    marks = tuple(filter(None, (*form.closers, (form.origin or form).opener)))
                    _, mark = yield from reader.span_until(marks)
                    reader.rewind(start)
                if mark in form.closers:
                    raise DamagedCallError
        self._out.end_call()

    def _sees_next_mark(self, form: ToolFormat) -> Reading[bool]:
        """Whether a closing mark or another call comes next."""
        reader = self._reader
        for mark in filter(None, (*form.closers, form.opener)):
            if (yield from reader.look(reader.take(mark, or_spelled=True))):
                return True
        if "{object}" in form.call:
            return (yield from reader.has_vision("{"))
        return form.has_section and (yield from reader.look(self._read_next_head(form)))

    def _read_next_head(self, form: ToolFormat) -> Reading[bool]:
        assert isinstance(form.arguments, Literals)
        if not (yield from self._read_head(form)):
            return False
        return (yield from self._reader.has_vision(form.arguments.brackets[0]))

    def _skip_closers(self, form: ToolFormat, text: str) -> Reading[None]:
        """A model may forget any of them, and may spell them if its opener was no quotation."""
        for word in words_of(text):
            if not (yield from self._reader.take_words(word, or_spelled=form.origin is None)):
                self.is_closed = False


def _read_object_value(reader: Reader) -> Reading[str]:
    """Arguments as a JSON object, also from a string that holds one. "" for any other value."""
    if (value := (yield from _value(reader))) is None:
        return ""
    if value.startswith('"'):
        text = _decoded(value).strip(SPACES)
        value = "{}" if value == '""' else read_whole(text, _only_value)
    return "{}" if value in ("null", "[]") else value if value.startswith("{") else ""


def _only_value(reader: Reader) -> Reading[str]:
    value = yield from _value(reader)
    return value if value and (yield from reader.is_at_end()) else ""


def _next_key(reader: Reader) -> Reading[str | None]:
    yield from reader.span(_BETWEEN_MEMBERS)
    pieces: list[str] = []
    if not (yield from reader.attempt(copy_key(reader, pieces))):
        return None
    return _decoded("".join(pieces).rstrip(SPACES + ":"))


def _value(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from reader.has_vision('"')):
        is_whole = yield from copy_string(reader, pieces.append)
    else:
        is_whole = bool((yield from copy_value(reader, pieces.append)))
    return "".join(pieces) if is_whole else None


def _string(reader: Reader) -> Reading[str]:
    value = yield from _value(reader)
    return _decoded(value) if value and value.startswith('"') else ""


def _decoded(string: str) -> str:
    try:
        return str(orjson.loads(string))
    except orjson.JSONDecodeError:  # half of a surrogate pair, which could not be sent on
        return ""
