"""Reads arguments that are elements named by their keys, and nested for arrays and objects."""

from typing import Any

from aioinfer.text.parser.literals import escaped
from aioinfer.text.parser.output import DamagedCallError, EventWriter
from aioinfer.text.parser.parameters import ValueSchema, as_json
from aioinfer.text.parser.reader import SPACE, Reader, Reading, Write
from aioinfer.text.syntax import Elements, ToolFormat

MAX_DEPTH = 64
"""Each level of nesting is a generator, which every token has to pass through."""

_EMPTY_VALUES = {"string": '""', "array": "[]", "object": "{}", "null": "null"}
"""What an empty element may be, by preference."""


class ElementReader:
    """Reads the arguments of one call, up to its closing marks."""

    def __init__(
        self, reader: Reader, out: EventWriter, form: ToolFormat, parameters: Any, has_grammar: bool
    ) -> None:
        assert isinstance(form.arguments, Elements)
        self._reader = reader
        self._out = out
        self._syntax = form.arguments
        self._call_closers = form.closers
        self._schema = ValueSchema.of(parameters)
        self._has_grammar = has_grammar
        self._has_token = reader.has_token(self._syntax.opener)

    def read(self) -> Reading[None]:
        self._out.arguments("{")
        yield from self._read_members(self._schema, depth=0)
        if self._call_closers and not (yield from self._call_end_is_next()):
            raise DamagedCallError

    def _read_members(self, schema: ValueSchema, depth: int) -> Reading[None]:
        declared = schema.names
        seen: set[str] = set()
        while key := (yield from self._reader.attempt(self._read_opening_tag())):
            if key in seen and not self._has_grammar:  # a grammar cannot rule out a repeated key
                raise DamagedCallError
            self._out.arguments(f'{", " if seen else ""}"{escaped(key)}": ')
            seen.add(key)
            yield from self._read_value(key, key in declared, schema.member(key), depth)

    def _read_items(self, schema: ValueSchema, depth: int) -> Reading[None]:
        index = 0
        while key := (yield from self._reader.attempt(self._read_opening_tag())):
            self._out.arguments(", " if index else "")
            yield from self._read_value(key, True, schema.item(index), depth)
            index += 1

    def _read_value(
        self, key: str, is_declared: bool, schema: ValueSchema, depth: int
    ) -> Reading[None]:
        """Read an element's content and its closing tag. A string is streamed as it arrives."""
        reader = self._reader
        out = self._out
        types = schema.types
        # A grammar cannot make a closing tag repeat a key that the model was free to choose.
        closing_key = None if self._has_grammar and (self._has_token or not is_declared) else key
        containers = types & {"array", "object"} if types else {"array", "object"}
        may_nest = containers and self._syntax.item and depth < MAX_DEPTH
        if may_nest and (first := (yield from reader.lookahead(self._read_opening_tag()))):
            if len(containers) == 2:
                containers = {"array" if first == self._syntax.item else "object"}
            is_array = "array" in containers
            out.arguments("[" if is_array else "{")
            yield from (self._read_items if is_array else self._read_members)(schema, depth + 1)
            yield from reader.take_while(SPACE)
            if not (yield from self._take_closing_tag(closing_key)):
                raise DamagedCallError
            out.arguments("]" if is_array else "}")
        elif types == {"string"} or (
            types == {"string", "null"} and not (yield from self._null_may_be_next())
        ):
            out.arguments('"')
            yield from self._copy_text(closing_key, lambda text: out.arguments(escaped(text)))
            out.arguments('"')
        else:
            pieces: list[str] = []
            yield from self._copy_text(closing_key, pieces.append)
            text = "".join(pieces)
            empty = (value for kind, value in _EMPTY_VALUES.items() if kind in types)
            out.arguments(as_json(text, types) if text else next(empty, '""'))

    def _null_may_be_next(self) -> Reading[bool]:
        return (yield from self._reader.peek()) in ("n", "N")

    def _copy_text(self, key: str | None, write: Write) -> Reading[None]:
        """Copy a value's text, and take its closing tag.

        Another tag that cannot be a quotation shows that the closing tag was lost.
        """
        reader = self._reader
        syntax = self._syntax
        marks = (syntax.opener,) if self._has_token else (syntax.closer, *self._call_closers[:1])
        while mark := (yield from reader.copy_until(marks, write)):
            if (yield from self._take_closing_tag(key)):
                return
            is_text = self._has_grammar or reader.is_at_mention
            if not is_text and (self._has_token or (yield from self._call_end_is_next())):
                break
            if not (yield from reader.take(mark)):
                break
            write(mark)
        raise DamagedCallError

    def _read_opening_tag(self) -> Reading[str]:
        """Return the key of the opening tag that comes next, or ""."""
        reader = self._reader
        syntax = self._syntax
        yield from reader.take_while(SPACE)
        if (yield from reader.is_next(syntax.closer)) or (yield from self._call_end_is_next()):
            return ""
        return (yield from self._read_key()) if (yield from reader.take(syntax.opener)) else ""

    def _take_closing_tag(self, key: str | None) -> Reading[bool]:
        """Take the closing tag of `key`, or with None, any closing tag."""
        reader = self._reader
        if key is not None:
            return (yield from reader.take(self._syntax.closing_tag(key)))
        return (yield from reader.take(self._syntax.closer)) and bool((yield from self._read_key()))

    def _read_key(self) -> Reading[str]:
        syntax = self._syntax
        key, _ = yield from self._reader.take_until((syntax.key_closer, syntax.opener, "\n"))
        return key if (yield from self._reader.take(syntax.key_closer)) else ""

    def _call_end_is_next(self) -> Reading[bool]:
        reader = self._reader
        for closer in self._call_closers:
            if (yield from reader.lookahead(reader.take_words(closer))):
                return True
        return False
