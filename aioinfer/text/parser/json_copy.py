"""Copies a model's JSON as it comes, such that the copy is valid whatever the model wrote."""

import json
import re

from aioinfer.text.parser.reader import SPACE, Reader, Reading, Write

WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[-+.\w]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_value(reader: Reader, write: Write) -> Reading[str | None]:
    """Return None for a whole value. Else close what is open, and return what was left out."""
    closers: list[str] = []
    held: list[str] = []  # a comma and a key are written only once their value starts
    while True:
        first = yield from reader.peek()
        if first in _CLOSERS:
            yield from reader.take(first)
            write("".join(held) + first)
            closers.append(_CLOSERS[first])
        elif first == '"':
            write("".join(held))
            yield from copy_string(reader, write)
        else:
            word = yield from reader.span(_WORD)
            if word not in WORDS and not _NUMBER.fullmatch(word):
                held.append(word)
                break
            write("".join(held) + WORDS.get(word, word))
        held.clear()

        is_separated = first in _CLOSERS
        while closers:
            held.append((yield from reader.span(SPACE)))
            if (yield from reader.take(closers[-1])):
                write("".join(held).replace(",", "") + closers.pop())
                held.clear()
                is_separated = False
            elif not is_separated and (yield from reader.take(",")):
                held.append(",")
                is_separated = True
            else:
                break
        if not closers:
            return None
        if not is_separated or (closers[-1] == "}" and not (yield from copy_key(reader, held))):
            break
    write("".join(reversed(closers)))
    return "".join(held)


def copy_key(reader: Reader, pieces: list[str]) -> Reading[bool]:
    """With its colon, up to the value."""
    if not (yield from reader.sees('"')):
        return False
    yield from copy_string(reader, pieces.append)
    yield from reader.copy(SPACE, pieces.append)
    if not (yield from reader.take(":")):
        return False
    pieces.append(":")
    yield from reader.copy(SPACE, pieces.append)
    return True


def copy_string(reader: Reader, write: Write) -> Reading[bool]:
    """Models write raw line breaks and stray backslashes, which are taken at face value."""
    yield from reader.take('"')
    write('"')
    while True:
        yield from reader.copy(_UNESCAPED, write)
        letter = yield from reader.peek()
        yield from reader.take(letter)
        if letter in ('"', ""):
            write('"')
            return bool(letter)
        write((yield from _escape(reader)) if letter == "\\" else escaped(letter))


def _escape(reader: Reader) -> Reading[str]:
    letter = yield from reader.peek()
    if not letter or letter not in '"\\/bfnrtu':
        return "\\\\"
    yield from reader.take(letter)
    digits = ""
    while letter == "u" and len(digits) < 4:
        digit = yield from reader.peek()
        if not digit or digit not in "0123456789abcdefABCDEF":
            return "\\\\u" + digits
        yield from reader.take(digit)
        digits += digit
    return "\\" + letter + digits
