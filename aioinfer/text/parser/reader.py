"""Reads text that arrives in pieces as if it were whole.

Each way to read is a generator, which yields while its answer depends on text yet to come. What is
built from them therefore cannot tell how the text was split.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from aioinfer.text.formats import words_of
from aioinfer.text.stops import StopFinder

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

SPACES = " \t\r\n"
SPACE = re.compile(f"[{SPACES}]*")


class Reader:
    __slots__ = ("_at", "_keepers", "_past", "_start", "_stops", "_text", "ended", "is_cut")

    def __init__(self) -> None:
        self.ended = False
        self.is_cut = False
        """It ended before its time, so a mark's beginning at its end is taken for that mark's."""
        self._text = ""
        self._start = 0  # of `_text`, in all the text
        self._at = 0  # in `_text`
        self._past: list[str] = []
        self._keepers = 0
        self._stops: StopFinder | None = None

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def is_cut_here(self) -> bool:
        return self.is_cut and self._at == len(self._text)

    def add(self, text: str) -> None:
        if self._stops:
            text = self._stops.feed(text, self.ended)
        if self._keepers:
            self._past.append(self._text[: self._at])
        self._text = self._text[self._at :] + text
        self._start += self._at
        self._at = 0

    def stop_at(self, stops: StopFinder | None) -> None:
        """All that is not yet read goes through `stops` first."""
        if stops and not self._stops:
            self._stops = stops
            self._text = self._text[: self._at] + stops.feed(self._text[self._at :], self.ended)

    @contextmanager
    def keeping(self) -> Iterator[int]:
        """Gives the position, to which one may `rewind` inside the block."""
        self._keepers += 1
        try:
            yield self.position
        finally:
            self._keepers -= 1
            if not self._keepers:
                self._past.clear()

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._start > position:
            pieces.append(self._past.pop())
            self._start -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = position - self._start

    def take_to(self, position: int) -> str:
        """After a `rewind` from there."""
        start, self._at = self._at, position - self._start
        return self._text[start : self._at]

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
        elif self.is_cut and mark.startswith(self._text[self._at : self._at + len(mark)]):
            self._at = len(self._text)
        return found

    def take_words(self, text: str) -> Reading[bool]:
        """A pattern's text, whatever whitespace stands before each of its words."""
        for word in words_of(text):
            yield from self.span(SPACE)
            if not (yield from self.take(word)):
                return False
        return True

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
            if match and self.ended and not self.is_cut and match[0] not in marks:
                match = None
            stop = match.start() if match else len(self._text)
            write(self._text[self._at : stop])
            self._at = stop
            if match and match[0] in marks:
                return match[0]
            if self.ended:
                self._at = len(self._text)
                return ""
            yield

    def span_until(self, marks: tuple[str, ...]) -> Reading[tuple[str, str]]:
        pieces: list[str] = []
        mark = yield from self.copy_until(marks, pieces.append)
        return "".join(pieces), mark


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
