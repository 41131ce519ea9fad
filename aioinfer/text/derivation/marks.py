"""Compares rendered texts without cutting a mark or a word in two."""

import re
from itertools import takewhile

from aioinfer.text.syntax import COMPOUND_MARK

MARK = re.compile(rf"{COMPOUND_MARK}|<[^<>\n]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{MARK.pattern}|\w+|.", re.DOTALL)


def shared_start(first: str, second: str) -> str:
    if first.startswith(second) or second.startswith(first):
        return min(first, second, key=len)
    return "".join(_shared(_ATOM.findall(first), _ATOM.findall(second)))


def shared_end(first: str, second: str) -> str:
    if first.endswith(second) or second.endswith(first):
        return min(first, second, key=len)
    return "".join(_shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])[::-1])


def without_shared_start(text: str, other: str) -> str:
    """Remove the start that `text` shares with `other`, whatever whitespace either has in it."""
    while shared := shared_start(text.lstrip(), other.lstrip()):
        text = text.lstrip().removeprefix(shared)
        other = other.lstrip().removeprefix(shared)
    return text


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def first_mark(text: str) -> str:
    """Return the mark that `text` starts with, or ""."""
    found = MARK.match(text.lstrip())
    return found[0] if found else ""


def from_last_mark(text: str) -> str:
    """Return the end of `text` from its last mark on, or "" if it has none."""
    starts = [found.start() for found in MARK.finditer(text)]
    return text[starts[-1] :] if starts else ""
