"""Streams a model's JSON, or literals with a similar syntax, as valid JSON."""

import json
import re
import sys
from json.encoder import encode_basestring

from aioinfer.text.parser.reader import SPACE, Reader, Reading, Write
from aioinfer.text.syntax import JSON, Literals

CONSTANTS = {"true": "true", "false": "false", "null": "null"}
"""JSON's and Python's constants, and the JSON for each."""
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}

_WORD = re.compile(r"[-+.\w]*")
_BARE_KEY = re.compile(r"""[^\s:=,(){}\[\]"'<]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNESCAPED = {quote: re.compile(rf'[^"{quote}\\\x00-\x1f]*') for quote in "\"'"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BEFORE_VALUE = (":", ",", "[", "{")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def escaped(text: str) -> str:
    """Escape text for the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


def copy_value(
    reader: Reader, write: Write, syntax: Literals = JSON, is_arguments: bool = False
) -> Reading[str]:
    """Copy one value as JSON. Return the last piece written, or "" if the value is malformed.

    With `is_arguments`, the outermost closing bracket is neither read nor written.
    """
    closers: list[tuple[str, str]] = []  # for each open bracket, the model's closer and JSON's
    held: list[str] = []  # a comma and a key are written only once their value starts
    while True:
        first = yield from reader.peek()
        opens = first in ("{", "[", syntax.brackets[0])
        if opens:
            yield from reader.take(first)
            last_piece = "{" if first == "{" or (is_arguments and not closers) else "["
            write("".join(held) + last_piece)
            closers.append((_CLOSERS[first], _CLOSERS[last_piece]))
        elif (yield from _string_is_next(reader, syntax)):
            write("".join(held))
            is_argument = is_arguments and len(closers) == 1
            if not (yield from copy_string(reader, write, syntax, is_argument)):
                return ""
            last_piece = '"'
        elif last_piece := (yield from _read_bare_value(reader, syntax)):
            write("".join(held) + last_piece)
        else:
            return ""
        held.clear()

        # Take commas and closing brackets, up to the start of the next value.
        is_separated = opens
        while closers:
            held.append((yield from reader.take_while(SPACE)))
            outermost = is_arguments and len(closers) == 1
            is_closing = yield from reader.is_next(closers[-1][0])
            if not is_separated and (yield from reader.take(",")):
                held.append(",")
                is_separated = True
            elif outermost and (is_closing or not is_separated):
                return last_piece
            elif is_closing:
                closer, last_piece = closers.pop()
                yield from reader.take(closer)
                write("".join(held).replace(",", "") + last_piece)
                held.clear()
                is_separated = False
            else:
                break
        if not closers:
            return last_piece
        if not is_separated or (
            closers[-1][1] == "}" and not (yield from copy_key(reader, held, syntax, outermost))
        ):
            return ""


def _read_bare_value(reader: Reader, syntax: Literals) -> Reading[str]:
    """Read a number, a constant or a raw string without its first quote. Return JSON, or ""."""
    word = yield from reader.take_while(_WORD)
    value = CONSTANTS.get(word) or (word if _NUMBER.fullmatch(word) else "")
    if not syntax.raw_quote:
        return value
    spaces = yield from reader.take_while(SPACE)
    if value and (yield from reader.peek()) in (",", "}", "]"):
        return value
    rest, _ = yield from reader.take_until((syntax.raw_quote,))
    text = word + spaces + rest
    if text.rstrip().endswith(_BEFORE_VALUE):  # the quote opens a later string, and ends none
        return ""
    return f'"{escaped(text)}"' if (yield from reader.take(syntax.raw_quote)) else ""


def copy_key(
    reader: Reader, pieces: list[str], syntax: Literals = JSON, outermost: bool = False
) -> Reading[bool]:
    """Append a key and its colon to `pieces`, and stop at the value."""
    if (yield from _string_is_next(reader, syntax)):
        yield from copy_string(reader, pieces.append, syntax)
    elif syntax.has_bare_keys(outermost) and (key := (yield from reader.take_while(_BARE_KEY))):
        pieces.append(f'"{escaped(key)}"')
    else:
        return False
    yield from reader.copy_while(SPACE, pieces.append)
    if not (yield from reader.take((syntax.assign if outermost else syntax.colon).strip())):
        return False
    pieces.append(":")
    yield from reader.copy_while(SPACE, pieces.append)
    return True


def copy_string(
    reader: Reader, write: Write, syntax: Literals = JSON, is_argument: bool = False
) -> Reading[bool]:
    """Copy a string, and return whether it was closed.

    Models write raw line breaks and stray backslashes, which are kept as those characters.
    """
    write('"')
    if syntax.raw_quote and (yield from reader.take(syntax.raw_quote)):
        yield from reader.copy_until((syntax.raw_quote,), lambda text: write(escaped(text)))
        if is_closed := (yield from reader.take(syntax.raw_quote)):
            write('"')
        return is_closed
    quote = yield from reader.peek()
    yield from reader.take(quote)
    while True:
        yield from reader.copy_while(_UNESCAPED[quote], write)
        if not (character := (yield from reader.peek())):
            return False
        yield from reader.take(character)
        is_apostrophe = character == "'" and is_argument and not (yield from _ends_argument(reader))
        if character == quote and not is_apostrophe:
            write('"')
            return True
        write(
            (yield from _read_escape(reader, syntax)) if character == "\\" else escaped(character)
        )


def _string_is_next(reader: Reader, syntax: Literals) -> Reading[bool]:
    if syntax.raw_quote and (yield from reader.is_next(syntax.raw_quote)):
        return True
    first = yield from reader.peek()
    return bool(first) and first in syntax.quotes


def _ends_argument(reader: Reader) -> Reading[bool]:
    """Whether the apostrophe just read ends an argument.

    LFM's template does not escape apostrophes, so only the text after one can tell.
    """
    with reader.checkpoint() as start:
        has_comma = yield from reader.take_words(",")
        if (yield from reader.take_words(")")):
            yield from reader.take_while(SPACE)
            ends = (yield from reader.peek()) in ("]", ",", "")
        else:
            has_key = has_comma and bool((yield from reader.take_while(_BARE_KEY)))
            ends = (has_key and (yield from reader.take_words("="))) or reader.is_cut_here
        reader.rewind(start)
    return ends


def _read_escape(reader: Reader, syntax: Literals) -> Reading[str]:
    """Read what follows a backslash, and return it as JSON. An unknown escape is kept as text."""
    character = yield from reader.peek()
    known = '"\\/bfnrtu' + ("'xU" if "'" in syntax.quotes else "")
    if not character or character not in known:
        return "\\\\"
    yield from reader.take(character)
    digits = ""
    while len(digits) < _HEX_DIGITS.get(character, 0):
        digit = yield from reader.peek()
        if not digit or digit not in "0123456789abcdefABCDEF":
            return "\\\\" + character + digits
        yield from reader.take(digit)
        digits += digit
    if character in "xU":
        code = int(digits, 16)
        return json.dumps(chr(code))[1:-1] if code <= sys.maxunicode else "\\\\U" + digits
    return character if character == "'" else "\\" + character + digits
