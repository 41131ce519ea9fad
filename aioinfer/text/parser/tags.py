"""Reads arguments that are bare text between tags.

Such a value has no escapes, and may quote the very tags around it. So a closing tag ends a value
only where another argument or the call's end follows it.
"""

import re
from typing import Any, NamedTuple

from aioinfer.text.json_schema import JSON_TYPES
from aioinfer.text.parser.literals import copy_value, escaped
from aioinfer.text.parser.output import DamagedCallError, EventWriter
from aioinfer.text.parser.parameters import as_json, names_of, types_of
from aioinfer.text.parser.reader import NAME, SPACE, Reader, Reading, Write
from aioinfer.text.syntax import CDATA, Literals, Tags, ToolFormat, fill, split_fields, words_of

_XML_ELEMENT = re.compile(f"<{NAME.pattern}")
_ALL_TYPES = " ".join(JSON_TYPES.values())


class _ArgumentHead(NamedTuple):
    """The tags before an argument's value."""

    key: str
    is_string: bool | None
    """Whether the tags label the value as a string. None in formats without such a label."""
    has_line_break: bool
    """Whether the value starts on a line of its own."""


class TagReader:
    """Reads the arguments of one call, up to its closing marks."""

    def __init__(
        self, reader: Reader, out: EventWriter, form: ToolFormat, parameters: Any, has_grammar: bool
    ) -> None:
        assert isinstance(form.arguments, Tags)
        self._reader = reader
        self._out = out
        self._form = form.origin or form
        self._tags = form.arguments
        self._parameters = parameters
        self._has_grammar = has_grammar
        self._declared_keys = names_of(parameters)
        self._seen_keys: set[str] = set()
        self._may_hide_argument = False
        """Some value could also be two arguments, of which the second lost its opening tag."""
        call_head = split_fields(self._form.call)[0]
        self._name_tag = call_head[max(0, call_head.rfind("<")) :]
        self._call_closers = words_of(split_fields(form.call)[-1])

    def read(self) -> Reading[None]:
        reader = self._reader
        out = self._out
        out.arguments("{")
        while not (yield from reader.lookahead(self._read_call_end())):
            head = yield from self._read_head()
            if head is None or head.key in self._seen_keys:
                raise DamagedCallError
            out.arguments(f'{", " if self._seen_keys else ""}"{escaped(head.key)}": ')
            self._seen_keys.add(head.key)
            yield from self._read_value(head)
        if self._may_hide_argument and self._declared_keys - self._seen_keys:
            raise DamagedCallError

    def _read_head(self) -> Reading[_ArgumentHead | None]:
        reader = self._reader
        tags = self._tags
        _, _, after_key, field, *rest = split_fields(tags.argument)
        yield from reader.take_while(SPACE)
        if not (yield from reader.take_words(tags.opener)):
            return None
        # A key holds no tag, which also keeps the cost of looking ahead linear.
        ends = tuple(filter(None, (tags.key_closer, "\n", tags.opener, tags.bare_closer)))
        key, _ = yield from reader.take_until(ends)
        if not (key and (yield from reader.take_words(after_key))):
            return None
        before_value = after_key
        is_string = None
        if field != "value":
            before_value = rest[0]
            label, _ = yield from reader.take_until((*words_of(before_value)[:1], *ends))
            is_string = label == tags.labelled(f"{{{field}}}", "string")
            if not (yield from reader.take_words(before_value)):
                return None
        spaces = before_value[len(before_value.rstrip()) :]
        return _ArgumentHead(key, is_string, (yield from reader.take(spaces)) and spaces == "\n")

    def _read_value(self, head: _ArgumentHead) -> Reading[None]:
        """Stream a string as it arrives. Read any other value whole, to find its type."""
        out = self._out
        if self._tags.quotes_strings:
            yield from self._copy_json_value()
            return
        if head.is_string is None:
            types = types_of(head.key, self._parameters)
        else:
            types = {"string"} if head.is_string else set(JSON_TYPES.values()) - {"string"}
        is_cdata = self._tags.cdata and (yield from self._reader.take(CDATA[0]))
        if (
            is_cdata
            or types == {"string"}
            or (types == {"string", "null"} and not (yield from self._null_is_next()))
        ):
            out.arguments('"')
            yield from self._copy_value(lambda text: out.arguments(escaped(text)), is_cdata)
            out.arguments('"')
        else:
            pieces: list[str] = []
            yield from self._copy_value(pieces.append, is_cdata=False)
            out.arguments(as_json("".join(pieces), types))

    def _copy_json_value(self) -> Reading[None]:
        reader = self._reader
        yield from reader.take_while(SPACE)
        is_whole = yield from copy_value(reader, self._out.arguments)
        if not (is_whole and (yield from reader.take_words(self._tags.closer))):
            raise DamagedCallError

    def _null_is_next(self) -> Reading[bool]:
        for word in ("null", "None"):
            for closer in (self._tags.closer, self._tags.bare_closer):
                if (yield from self._reader.is_next(word + closer)):
                    return True
        return False

    def _copy_value(self, write: Write, is_cdata: bool) -> Reading[None]:
        """Copy a value's text, and take its closing tag."""
        reader = self._reader
        tags = self._tags
        if is_cdata or not (tags.opener and tags.closer.strip() and self._call_closers):
            closer = CDATA[1] + tags.closer if is_cdata else tags.closer
            yield from reader.copy_until((closer,), write)
            is_whole = yield from reader.take(closer)
        elif self._has_grammar:
            is_whole = yield from self._copy_enforced_value(write)
        else:
            is_whole = yield from self._copy_free_value(write)
        if not is_whole:
            raise DamagedCallError

    def _copy_enforced_value(self, write: Write) -> Reading[bool]:
        """Copy a value under a grammar, which ends it at a closing tag that another tag follows."""
        reader = self._reader
        tags = self._tags
        while closer := (yield from reader.copy_until((tags.closer, tags.bare_closer), write)):
            yield from reader.take(closer)
            for tag in (tags.opener, self._call_closers[0]):
                if (yield from reader.lookahead(reader.take(tags.separator + tag[0]))):
                    return True
            if reader.is_cut_here:
                break
            write(closer)
        return False

    def _copy_free_value(self, write: Write) -> Reading[bool]:
        """Copy a value that no grammar constrains, and that may quote tags or whole calls.

        Return False if the text is as likely a damaged call as a quotation.
        """
        reader = self._reader
        tags = self._tags
        name_tag = words_of(self._name_tag)[0] if self._name_tag else tags.opener
        if tags.opener.startswith(name_tag):  # the word alone would hide an argument's opener
            name_tag = self._name_tag or tags.opener
        followers = (tags.opener, self._call_closers[0])
        marks = (
            *(tags.closer, tags.bare_closer, name_tag, *followers),
            *(tags.separator + tag for tag in followers),
        )
        pieces: list[str] = []
        depth = 0  # the nesting of quoted calls, inside which no tag ends the value
        num_open_tags = 0  # quoted opening tags of arguments, not yet closed
        may_have_ended = False  # the value holds the end of a call that it did not open

        def keep(text: str) -> None:
            pieces.append(text)
            write(text)

        while mark := (yield from reader.copy_until(marks, keep)):
            tag = mark.lstrip()
            if depth:
                if tag == self._call_closers[0]:
                    depth -= 1
            elif tag == tags.bare_closer:
                if (yield from reader.lookahead(self._read_closer(mark))):
                    return (yield from reader.take(mark))
                if (yield from reader.lookahead(self._read_damaged_head(mark))):
                    return False
                if num_open_tags:
                    num_open_tags -= 1
                elif tags.argument.count("<") == 2:  # one tag has both the key and the value
                    looks_real = yield from reader.is_next(tags.closer + tags.separator)
                    self._may_hide_argument |= looks_real
            elif tag == tags.opener:
                num_open_tags += 1
                head = yield from reader.lookahead(self._read_head())
                is_on_lines = tags.closer != tags.bare_closer
                if head and may_have_ended:
                    return False
                if head and self._is_expected(head.key) and head.has_line_break == is_on_lines:
                    return is_on_lines and self._lacks_only_closer(pieces, mark)
            elif tag == self._call_closers[0]:
                if (yield from reader.lookahead(self._read_call_end(num_missing=1))):
                    return not may_have_ended and self._lacks_only_closer(pieces, mark)
                may_have_ended = True
            may_open_call = self._name_tag.startswith(tag)
            if may_open_call and (
                yield from reader.lookahead(self._read_call_head(self._name_tag))
            ):
                depth += 1
            if not (yield from reader.take(mark)):  # the reply was cut in what follows
                break
            keep(mark)
        return False

    def _is_expected(self, key: str) -> bool:
        return key not in self._seen_keys and (
            key in self._declared_keys or not self._declared_keys
        )

    def _lacks_only_closer(self, pieces: list[str], follower: str) -> bool:
        """Whether the value plainly ends before `follower`, although its closing tag is missing."""
        tags = self._tags
        ending = "".join(pieces)[-2 * len(tags.closer) :]
        has_part_of_closer = any(word in ending for word in re.findall(r"\w+", tags.closer) or [""])
        is_apart = follower.startswith(tags.separator) and not ending.endswith("\n")
        return is_apart and not has_part_of_closer

    def _read_closer(self, closer: str) -> Reading[bool]:
        """Read a closing tag, and then an argument's head or the call's end."""
        yield from self._reader.take(closer)
        if (yield from self._reader.attempt(self._read_head())):
            return True
        return (yield from self._read_call_end())

    def _read_damaged_head(self, closer: str) -> Reading[bool]:
        """Read a closing tag, and then an argument's opening tag that lacks some part."""
        reader = self._reader
        tags = self._tags
        yield from reader.take(closer)
        yield from reader.take_while(SPACE)
        if (yield from reader.attempt(reader.take_words(tags.opener))):
            return True
        text, end = yield from reader.take_until((">", "\n"))
        if end != ">" or _XML_ELEMENT.fullmatch(text):
            return False
        keys = (
            self._declared_keys - self._seen_keys if self._declared_keys else NAME.findall(text)[:1]
        )
        head = tags.argument.partition("{value}")[0]
        return any(
            _is_subsequence(text, fill(head, key=key, is_string="true false", type=_ALL_TYPES))
            for key in keys
            if key and key in text
        )

    def _read_call_end(self, num_missing: int = 0) -> Reading[bool]:
        """Read the call's closers.

        One may be missing if another call or the reply's end follows.
        """
        reader = self._reader
        form = self._form
        call_head = split_fields(form.call)[0]
        num_found = 0
        for index, closer in enumerate(form.closers):
            is_between_calls = index == len(self._call_closers)
            if is_between_calls and (yield from reader.lookahead(self._read_call_head(call_head))):
                return num_missing <= 1
            if (yield from reader.take_words(closer)):
                num_found += 1
            else:
                num_missing += 1
        if num_found and not num_missing:
            return True
        if num_missing > 1:
            return False
        if (yield from reader.is_at_end()):
            # With no closer at all, more arguments may have been due.
            return num_found > 0 or not form.closers
        return bool(call_head) and (yield from self._read_call_head(call_head))

    def _read_call_head(self, head: str) -> Reading[bool]:
        """Read `head` and a tool's name, and check that an argument or the call's end follows."""
        reader = self._reader
        if not (yield from reader.take_words(head)):
            return False
        for after_field in split_fields(self._form.call)[2:-2:2]:
            if not (
                (yield from reader.take_while(NAME)) and (yield from reader.take_words(after_field))
            ):
                return False
        return (yield from arguments_are_next(reader, self._form))


def arguments_are_next(reader: Reader, form: ToolFormat) -> Reading[bool]:
    """Whether a call's first argument comes next, or the end of a call that has none."""
    assert not isinstance(form.arguments, Literals)
    for mark in (form.arguments.opener, *form.closers):
        if (yield from reader.lookahead(reader.take_words(mark))):
            return True
    return False


def _is_subsequence(part: str, whole: str) -> bool:
    letters = iter(whole)
    return all(letter in letters for letter in part)
