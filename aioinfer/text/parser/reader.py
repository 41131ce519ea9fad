"""Reads text that arrives in pieces as if it were whole.

Each way to read is a generator, which yields while its answer depends on text yet to come. What is
built from them therefore cannot tell how the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

SPACES = " \t\r\n"
SPACE = re.compile(f"[{SPACES}]*")


class Reader:
    __slots__ = ("_at", "_kept", "_kept_from", "_text", "ended")

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._kept: list[str] | None = None
        self._kept_from = 0

    def add(self, text: str) -> None:
        if self._kept is not None:
            self._kept.append(self._text[self._kept_from : self._at])
            self._kept_from = 0
        self._text = self._text[self._at :] + text
        self._at = 0

    def keep(self) -> None:
        """Remember what is read from here on, in case it is not what it seems."""
        self._kept, self._kept_from = [], self._at

    def release(self) -> str:
        kept, self._kept = self._kept, None
        return "" if kept is None else "".join(kept) + self._text[self._kept_from : self._at]

    def take_rest(self) -> str:
        """All that has come so far."""
        rest, self._at = self._text[self._at :], len(self._text)
        return rest

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, mark: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(mark)]) != mark:
            if self.ended or not mark.startswith(ahead):
                return False
            yield
        return True

    def take(self, mark: str) -> Reading[bool]:
        if found := (yield from self.sees(mark)):
            self._at += len(mark)
        return found

    def copy(self, run: re.Pattern[str], write: Write) -> Reading[None]:
        """`run` is a class of characters with a star."""
        while True:
            match = run.match(self._text, self._at)
            assert match
            self._at = match.end()
            write(match[0])
            if self._at < len(self._text) or self.ended:
                return
            yield

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def copy_until(self, marks: tuple[str, ...], write: Write) -> Reading[str]:
        """Stop before the first of the marks and return it, or "" at the end."""
        search = _whole_or_cut(marks).search
        while True:
            match = search(self._text, self._at)
            if match and self.ended and match[0] not in marks:
                match = None
            stop = match.start() if match else len(self._text)
            write(self._text[self._at : stop])
            self._at = stop
            if match and match[0] in marks:
                return match[0]
            if self.ended:
                return ""
            yield


def read_whole(text: str, read: Callable[[Reader], Reading[T]]) -> T:
    reader = Reader()
    reader.add(text)
    reader.ended = True
    try:
        next(read(reader))
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a reader waited for more than the whole text")


@cache
def _whole_or_cut(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a mark, or as much of one as there is before the text ends."""
    patterns = [
        re.escape(mark[0]) + "".join(rf"(?:{re.escape(letter)}|\Z)" for letter in mark[1:])
        for mark in marks
    ]
    return re.compile("|".join(patterns))
