"""Reads tool calls in any format, as its ToolFormat describes them.

Most reading functions return whether they found what they look for. A call starts streaming only
once its arguments do, so a call that is damaged before them stays text. Later damage raises
DamagedCallError.
"""

import re
from collections.abc import Iterable, Mapping

import orjson

from aioinfer.text.chat import Tool
from aioinfer.text.parser.elements import ElementReader
from aioinfer.text.parser.literals import copy_key, copy_string, copy_value
from aioinfer.text.parser.output import DamagedCallError, EventWriter
from aioinfer.text.parser.parameters import names_of
from aioinfer.text.parser.reader import NAME, SPACE, SPACES, Reader, Reading, read_whole
from aioinfer.text.parser.tags import TagReader, arguments_are_next
from aioinfer.text.syntax import Literals, Tags, ToolFormat, split_fields, words_of

_NAME_BEFORE_COLON = re.compile(r"[-\w./]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")
_BETWEEN_MEMBERS = re.compile(f"[{SPACES},]*")
_AFTER_CALL = re.compile(f"[{SPACES}}},;]*")


class CallReader:
    def __init__(
        self, reader: Reader, out: EventWriter, tools: Mapping[str, Tool], has_grammar: bool
    ) -> None:
        self.is_closed = True
        """False once a call has lacked one of its closers."""
        self._reader = reader
        self._out = out
        self._tools = tools
        self._has_grammar = has_grammar

    def read_any(self, forms: Iterable[ToolFormat]) -> Reading[str | None]:
        """Read calls in the first form that fits, and return None.

        If no form fits, consume and return the text that looked like a call.
        """
        reader = self._reader
        with reader.checkpoint() as start:
            furthest = start
            for form in forms:
                if (yield from self._read_section(form)):
                    return None
                furthest = max(furthest, reader.position)
                reader.rewind(start)
        return reader.take_to(furthest)

    def read_arguments(self, form: ToolFormat, name: str, is_alone: bool = False) -> Reading[bool]:
        """Read the arguments of a call to `name`, up to its closers.

        With `is_alone`, any text between the arguments and the closers damages the call.
        """
        reader = self._reader
        out = self._out
        if not isinstance(form.arguments, Literals):
            if not (yield from arguments_are_next(reader, form)):
                return False
            out.start_call(name)
            tool = self._tools.get(name)
            parameters = tool.parameters if tool else None
            kind = TagReader if isinstance(form.arguments, Tags) else ElementReader
            yield from kind(reader, out, form, parameters, self._has_grammar).read()
            out.end_call()
            return True
        if (first := (yield from reader.peek())) == form.arguments.brackets[0]:
            yield from self._copy_arguments(name, form.arguments)
        elif first == '"' and (arguments := (yield from _read_object_value(reader))):
            self._start_call(name, arguments)
        elif first == '"' or name not in self._tools or self._parameter_names(name):
            return False
        elif (yield from self._mark_is_next(form)) or not (first or reader.is_cut):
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
            yield from reader.take_while(_AFTER_CALL)
            yield from reader.attempt(reader.take_words(form.separator))
            found = yield from reader.attempt(self._read_call(form))
        yield from self._skip_closers(form, tail)
        if not form.has_section:
            yield from reader.attempt(reader.take_words(form.separator))
        return True

    def _read_call(self, form: ToolFormat) -> Reading[bool]:
        if "{object}" in form.call:
            found = (yield from self._skip_head(form)) and (yield from self._read_objects(form))
        elif name := (yield from self._read_head(form)):
            found = yield from self.read_arguments(form, name)
        else:
            found = False
        if found:
            yield from self._skip_closers(form, split_fields(form.call)[-1])
        return found

    def _skip_head(self, form: ToolFormat) -> Reading[bool]:
        """Read a call up to its object. A field there may be empty, since the object decides."""
        pieces = split_fields(form.call)[:-2]
        for index, piece in enumerate(pieces):
            if piece == "name" and index % 2:
                yield from self._read_name(form, pieces[index + 1])
            elif index % 2:
                yield from self._reader.take_while(NAME)
            elif not (yield from self._reader.take_words(piece)):
                return False
        return True

    def _read_head(self, form: ToolFormat) -> Reading[str]:
        """Read a call up to its arguments, and return the tool's name or "".

        One mark after the opener may be missing if the name is that of an offered tool.
        """
        reader = self._reader
        pieces = split_fields(form.call)[:-2]
        if not form.has_section and not (
            yield from reader.lookahead(reader.take_words(form.opener))
        ):
            return ""
        name = ""
        num_missing = 0
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                for word in words_of(piece):
                    if not (yield from reader.attempt(reader.take_words(word))):
                        num_missing += 1
                if num_missing > (0 if form.known_names else 1):
                    return ""
                yield from reader.take_while(SPACE)
            elif piece == "name":
                if not (name := (yield from self._read_name(form, pieces[index + 1]))):
                    return ""
            else:
                yield from reader.take_while(NAME)
        return name if not num_missing or name in self._tools else ""

    def _read_name(self, form: ToolFormat, following: str) -> Reading[str]:
        """Read a tool's name. With `known_names`, give up as soon as no offered name can match."""
        name_pattern = _NAME_BEFORE_COLON if following.startswith(":") else NAME
        first = yield from self._reader.peek()
        names = (name for name in self._tools if name[:1] == first)
        listed = (name for name in names if form.known_names or not name_pattern.fullmatch(name))
        for name in sorted(listed, key=len, reverse=True):
            if (yield from self._reader.take(name, or_spelled=True)):
                return name
        return "" if form.known_names else (yield from self._reader.take_while(name_pattern))

    def _read_objects(self, form: ToolFormat) -> Reading[bool]:
        """Read one JSON call, or several where one belongs, which models write in a list or not."""
        reader = self._reader
        yield from reader.take_while(SPACE)
        is_list = not form.bare and (yield from reader.take("["))
        yield from reader.take_while(SPACE)
        if not (yield from self._read_object(form, is_list)):
            return False
        while (yield from reader.attempt(self._read_object(form, is_list))):
            pass
        if is_list:
            yield from reader.take("]")
        return True

    def _read_object(self, form: ToolFormat, in_list: bool) -> Reading[bool]:
        """Read `{"name": ..., "arguments": ...}`.

        Without an opener, the object may be ordinary JSON, so a name alone does not start a call.
        """
        reader = self._reader
        assert isinstance(form.arguments, Literals)
        name_key = form.object_keys[0]
        argument_keys = (form.object_keys[1], *_ARGUMENT_KEYS)
        name = ""
        arguments = ""  # set if the arguments came before the name, or not as an object
        last_piece = ""  # set if the arguments were streamed as they came
        other_keys: set[str] = set()
        if not (yield from reader.take("{")):
            return False
        is_well_formed = True
        while is_well_formed and (key := (yield from _read_next_key(reader))) is not None:
            if key == name_key and not name:
                name = yield from _read_string(reader)
                is_well_formed = name in self._tools if form.known_names else bool(name)
            elif key not in argument_keys or arguments or last_piece:
                other_keys.add(key)
                is_possible = key in _OTHER_KEYS or not form.known_names
                is_well_formed = is_possible and (yield from _read_value(reader)) is not None
            elif name and (yield from reader.is_next("{")):
                last_piece = yield from self._copy_arguments(name, form.arguments)
            else:
                arguments = yield from _read_object_value(reader)
                is_well_formed = bool(arguments)
        is_closed = is_well_formed and (yield from reader.take("}"))
        if last_piece:
            # With a brace missing, the last members of a nested object could be its parent's.
            is_unambiguous = is_closed or (is_well_formed and last_piece != "}")
            if not is_unambiguous or self._may_be_arguments(other_keys - {*_OTHER_KEYS}, name):
                raise DamagedCallError
        else:
            harmless = {*_OTHER_KEYS} if arguments else {*_OTHER_KEYS} - self._parameter_names(name)
            if not (is_closed and name and other_keys <= harmless):
                return False
            self._start_call(name, arguments or "{}")
        if in_list and (yield from reader.lookahead(reader.take_words("]"))):
            yield from reader.take_while(SPACE)
            self._out.end_call()
        else:
            yield from self._end_call(form)
        return True

    def _parameter_names(self, name: str) -> set[str]:
        return names_of(self._tools[name].parameters) if name in self._tools else set()

    def _may_be_arguments(self, keys: set[str], name: str) -> bool:
        """Whether keys beside a call's arguments may have been meant as more arguments."""
        if not keys:
            return False
        declared = self._parameter_names(name)
        return not declared or not keys.isdisjoint({*declared, *_ARGUMENT_KEYS})

    def _start_call(self, name: str, arguments: str) -> None:
        self._out.start_call(name)
        self._out.arguments(arguments.removesuffix("}"))

    def _copy_arguments(self, name: str, syntax: Literals) -> Reading[str]:
        """Start a call and stream its arguments. Return the last piece inside their brackets."""
        reader = self._reader
        self._out.start_call(name)
        last_piece = yield from copy_value(reader, self._out.arguments, syntax, is_arguments=True)
        if last_piece and (yield from reader.take(syntax.brackets[1])):
            return last_piece
        # The closing bracket alone may be missing, if a closing tag follows.
        if last_piece not in ("", "}") and (yield from reader.is_next("</")):
            return last_piece
        raise DamagedCallError

    def _end_call(self, form: ToolFormat, is_alone: bool = False) -> Reading[None]:
        """End the call, unless what follows looks like the rest of its arguments.

        A lost quote or bracket can close the arguments early, which leaves such a rest.
        """
        reader = self._reader
        yield from reader.take_while(_AFTER_CALL)
        if not (self._has_grammar or (yield from self._mark_is_next(form))):
            first = yield from reader.peek()
            if first in ('"', "'") or (first and is_alone):
                raise DamagedCallError
            if form.closers:  # in a format without closers, whatever follows is prose
                with reader.checkpoint() as start:
                    marks = tuple(filter(None, (*form.closers, (form.origin or form).opener)))
                    _, mark = yield from reader.take_until(marks)
                    reader.rewind(start)
                if mark in form.closers:
                    raise DamagedCallError
        self._out.end_call()

    def _mark_is_next(self, form: ToolFormat) -> Reading[bool]:
        """Whether a closing mark or another call comes next."""
        reader = self._reader
        for mark in filter(None, (*form.closers, form.opener)):
            if (yield from reader.lookahead(reader.take(mark, or_spelled=True))):
                return True
        if "{object}" in form.call:
            return (yield from reader.is_next("{"))
        return form.has_section and (yield from reader.lookahead(self._read_next_head(form)))

    def _read_next_head(self, form: ToolFormat) -> Reading[bool]:
        assert isinstance(form.arguments, Literals)
        if not (yield from self._read_head(form)):
            return False
        return (yield from self._reader.is_next(form.arguments.brackets[0]))

    def _skip_closers(self, form: ToolFormat, text: str) -> Reading[None]:
        """Take the closers in `text`, any of which may be missing.

        They may be spelled in ordinary tokens, provided that the call had its opener.
        """
        for word in words_of(text):
            if not (yield from self._reader.take_words(word, or_spelled=form.origin is None)):
                self.is_closed = False


def _read_object_value(reader: Reader) -> Reading[str]:
    """Read arguments as a JSON object, or a string that holds one. Return "" for other values."""
    if (value := (yield from _read_value(reader))) is None:
        return ""
    if value.startswith('"'):
        text = _decoded(value).strip(SPACES)
        value = "{}" if value == '""' else read_whole(text, _read_only_value)
    if value in ("null", "[]"):
        return "{}"
    return value if value.startswith("{") else ""


def _read_only_value(reader: Reader) -> Reading[str]:
    value = yield from _read_value(reader)
    return value if value and (yield from reader.is_at_end()) else ""


def _read_next_key(reader: Reader) -> Reading[str | None]:
    yield from reader.take_while(_BETWEEN_MEMBERS)
    pieces: list[str] = []
    if not (yield from reader.attempt(copy_key(reader, pieces))):
        return None
    return _decoded("".join(pieces).rstrip(SPACES + ":"))


def _read_value(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    if (yield from reader.is_next('"')):
        is_whole = yield from copy_string(reader, pieces.append)
    else:
        is_whole = bool((yield from copy_value(reader, pieces.append)))
    return "".join(pieces) if is_whole else None


def _read_string(reader: Reader) -> Reading[str]:
    value = yield from _read_value(reader)
    return _decoded(value) if value and value.startswith('"') else ""


def _decoded(string: str) -> str:
    try:
        return str(orjson.loads(string))
    except orjson.JSONDecodeError:  # half of a surrogate pair, which could not be sent on
        return ""
