"""Copies a model's JSON, or literals like it, as they come. A whole value's copy is JSON."""

import json
import re
import sys
from json.encoder import encode_basestring

from aioinfer.text.formats import JSON, Literals
from aioinfer.text.parser.reader import SPACE, Reader, Reading, Write

WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}

_WORD = re.compile(r"[-+.\w]*")
_BARE_KEY = re.compile(r"""[^\s:=,(){}\[\]"'<]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNESCAPED = {quote: re.compile(rf'[^"{quote}\\\x00-\x1f]*') for quote in "\"'"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BEFORE_VALUE = (":", ",", "[", "{")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


def copy_value(
    reader: Reader, write: Write, syntax: Literals = JSON, is_arguments: bool = False
) -> Reading[str]:
    """Return the last piece of the copy, or "" if the value is malformed.

    The closing bracket of arguments is neither read nor written.
    """
    closers: list[tuple[str, str]] = []  # the model's and JSON's
    held: list[str] = []  # a comma and a key are written only once their value starts
    while True:
        first = yield from reader.peek()
        opens = first in ("{", "[", syntax.brackets[0])
        if opens:
            yield from reader.take(first)
            last = "{" if first == "{" or (is_arguments and not closers) else "["
            write("".join(held) + last)
            closers.append((_CLOSERS[first], _CLOSERS[last]))
        elif (yield from _sees_string(reader, syntax)):
            write("".join(held))
            is_argument = is_arguments and len(closers) == 1
            if not (yield from copy_string(reader, write, syntax, is_argument)):
                return ""
            last = '"'
        elif last := (yield from _read_bare_value(reader, syntax)):
            write("".join(held) + last)
        else:
            return ""
        held.clear()

        is_separated = opens
        while closers:
            held.append((yield from reader.span(SPACE)))
            outermost = is_arguments and len(closers) == 1
            is_closing = yield from reader.has_vision(closers[-1][0])
            if not is_separated and (yield from reader.take(",")):
                held.append(",")
                is_separated = True
            elif outermost and (is_closing or not is_separated):
                return last
            elif is_closing:
                closer, last = closers.pop()
                yield from reader.take(closer)
                write("".join(held).replace(",", "") + last)
                held.clear()
                is_separated = False
            else:
                break
        if not closers:
            return last
        if not is_separated or (
            closers[-1][1] == "}" and not (yield from copy_key(reader, held, syntax, outermost))
        ):
            return ""


def _read_bare_value(reader: Reader, syntax: Literals) -> Reading[str]:
    """A number, a constant or a raw string that lacks its first quote, as JSON. Else ""."""
    word = yield from reader.span(_WORD)
    value = WORDS.get(word) or (word if _NUMBER.fullmatch(word) else "")
    if not syntax.raw_quote:
        return value
    spaces = yield from reader.span(SPACE)
    if value and (yield from reader.peek()) in (",", "}", "]"):
        return value
    rest, _ = yield from reader.span_until((syntax.raw_quote,))
    text = word + spaces + rest
    if text.rstrip().endswith(_BEFORE_VALUE):  # so the quote opens a later string
        return ""
    return f'"{escaped(text)}"' if (yield from reader.take(syntax.raw_quote)) else ""


def copy_key(
    reader: Reader, pieces: list[str], syntax: Literals = JSON, outermost: bool = False
) -> Reading[bool]:
    """With its colon, up to the value."""
    if (yield from _sees_string(reader, syntax)):
        yield from copy_string(reader, pieces.append, syntax)
    elif syntax.has_bare_keys(outermost) and (key := (yield from reader.span(_BARE_KEY))):
        pieces.append(f'"{escaped(key)}"')
    else:
        return False
    yield from reader.copy(SPACE, pieces.append)
    if not (yield from reader.take((syntax.assign if outermost else syntax.colon).strip())):
        return False
    pieces.append(":")
    yield from reader.copy(SPACE, pieces.append)
    return True


def copy_string(
    reader: Reader, write: Write, syntax: Literals = JSON, is_argument: bool = False
) -> Reading[bool]:
    """Models write raw line breaks and stray backslashes, which are taken at face value."""
    write('"')
    if syntax.raw_quote and (yield from reader.take(syntax.raw_quote)):
        yield from reader.copy_until((syntax.raw_quote,), lambda text: write(escaped(text)))
        if is_closed := (yield from reader.take(syntax.raw_quote)):
            write('"')
        return is_closed
    quote = yield from reader.peek()
    yield from reader.take(quote)
    while True:
        yield from reader.copy(_UNESCAPED[quote], write)
        if not (letter := (yield from reader.peek())):
            return False
        yield from reader.take(letter)
        is_apostrophe = letter == "'" and is_argument and not (yield from _ends_argument(reader))
        if letter == quote and not is_apostrophe:
            write('"')
            return True
        write((yield from _escape(reader, syntax)) if letter == "\\" else escaped(letter))


def _sees_string(reader: Reader, syntax: Literals) -> Reading[bool]:
    if syntax.raw_quote and (yield from reader.has_vision(syntax.raw_quote)):
        return True
    first = yield from reader.peek()
    return bool(first) and first in syntax.quotes


def _ends_argument(reader: Reader) -> Reading[bool]:
    """LFM's template does not escape apostrophes, so only what follows one shows what it is."""
    with reader.keeping() as start:
        has_comma = yield from reader.take_words(",")
        if (yield from reader.take_words(")")):
            yield from reader.span(SPACE)
            ends = (yield from reader.peek()) in ("]", ",", "")
        else:
            has_key = has_comma and bool((yield from reader.span(_BARE_KEY)))
            ends = (has_key and (yield from reader.take_words("="))) or reader.is_cut_here
        reader.rewind(start)
    return ends


def _escape(reader: Reader, syntax: Literals) -> Reading[str]:
    letter = yield from reader.peek()
    known = '"\\/bfnrtu' + ("'xU" if "'" in syntax.quotes else "")
    if not letter or letter not in known:
        return "\\\\"
    yield from reader.take(letter)
    digits = ""
    while len(digits) < _HEX_DIGITS.get(letter, 0):
        digit = yield from reader.peek()
        if not digit or digit not in "0123456789abcdefABCDEF":
            return "\\\\" + letter + digits
        yield from reader.take(digit)
        digits += digit
    if letter in "xU":
        code = int(digits, 16)
        return json.dumps(chr(code))[1:-1] if code <= sys.maxunicode else "\\\\U" + digits
    return letter if letter == "'" else "\\" + letter + digits
