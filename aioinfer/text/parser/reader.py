"""Reads text that arrives in pieces as if it were whole.

Each way to read is a generator, which yields while its answer depends on text yet to come. What is
built from them therefore cannot tell how the text was split, with one exception: a mark that the
vocabulary has as a token counts only where one piece holds it. Spelled in several, it is text.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from aioinfer.text.formats import MENTION, any_of, words_of
from aioinfer.text.stops import StopFinder

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

SPACES = " \t\r\n"
SPACE = re.compile(f"[{SPACES}]*")

_MENTION = re.compile(MENTION)
_LOOK_BEHIND = 2  # characters that `_MENTION` matches


class Reader:
    def __init__(self, tokens: frozenset[str] = frozenset()) -> None:
        """`tokens` are the marks that the vocabulary has as tokens."""
        self.ended = False
        self.is_cut = False
        """It ended before its time, so a mark's beginning at its end is taken for that mark's."""
        self.furthest = 0
        """The furthest position from which the reader has gone back."""
        self._text = ""
        self._start = 0  # of `_text`, in all the text
        self._at = 0  # in `_text`
        self._past: list[str] = []
        self._keepers = 0
        self._stops: StopFinder | None = None
        self._tokens = any_of(tokens)
        self._min_token_length = min(map(len, tokens), default=sys.maxsize)
        self._token_positions: set[int] = set()
        self._num_added = 0  # characters, with those that `_stops` holds back

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def is_cut_here(self) -> bool:
        return self.is_cut and self._at == len(self._text)

    @property
    def is_at_mention(self) -> bool:
        """Inline code starts with what comes next."""
        return bool(_MENTION.match(self._text, max(0, self._at - _LOOK_BEHIND), self._at))

    def add(self, text: str) -> None:
        """`text` is one token's."""
        if len(text) >= self._min_token_length and self._tokens.search(text):
            found = self._tokens.finditer(text)
            self._token_positions.update(self._num_added + token.start() for token in found)
        self._num_added += len(text)
        if self._stops:
            text = self._stops.feed(text, self.ended)
        if (done := self._at - _LOOK_BEHIND) > 0:
            if self._keepers:
                self._past.append(self._text[:done])
            self._text = self._text[done:] + text
            self._start += done
            self._at = _LOOK_BEHIND
        else:
            self._text += text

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
        self.furthest = max(self.furthest, self.position)
        pieces = [self._text]
        while self._past and self._start > position - _LOOK_BEHIND:
            pieces.append(self._past.pop())
            self._start -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = position - self._start

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Go back if `reading` finds nothing, unless the cut of the reply is the reason."""
        with self.keeping() as start:
            found = yield from reading
            if not (found or self.is_cut_here):
                self.rewind(start)
        return found

    def look(self, reading: Reading[T]) -> Reading[T]:
        """Like `attempt`, but go back also if `reading` finds something."""
        with self.keeping() as start:
            if found := (yield from self.attempt(reading)):
                self.rewind(start)
        return found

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

    def has_vision(self, mark: str, or_spelled: bool = False) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(mark)]) != mark:
            if self.ended or not mark.startswith(ahead):
                return False
            yield
        return or_spelled or not self._is_spelled(mark, self._at)

    def take(self, mark: str, or_spelled: bool = False) -> Reading[bool]:
        if found := (yield from self.has_vision(mark, or_spelled)):
            self._at += len(mark)
        elif self.is_cut and mark[:-1].startswith(self._text[self._at : self._at + len(mark)]):
            self._at = len(self._text)
        return found

    def take_words(self, text: str, or_spelled: bool = False) -> Reading[bool]:
        """A pattern's text, whatever whitespace stands before each of its words."""
        for word in words_of(text):
            yield from self.span(SPACE)
            if not (yield from self.take(word, or_spelled)):
                return False
        return True

    def is_at_end(self) -> Reading[bool]:
        """Take any whitespace, and tell whether the reply ends after it."""
        yield from self.span(SPACE)
        return not (yield from self.peek())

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
            while match and not self._may_be_mark(match, marks):
                match = search(self._text, match.start() + 1)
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

    def _may_be_mark(self, match: re.Match[str], marks: tuple[str, ...]) -> bool:
        found = match[0]
        # At a cut, letters that could start a mark such as `call:` more likely end a word.
        if self.ended and found not in marks and (not self.is_cut or found[0].isalnum()):
            return False
        return any(x.startswith(found) and not self._is_spelled(x, match.start()) for x in marks)

    def _is_spelled(self, mark: str, at: int) -> bool:
        """Whether the text at `at` has ordinary tokens where `mark` has a token of its own."""
        if len(mark) < self._min_token_length:
            return False
        starts = (at + token.start() for token in self._tokens.finditer(mark))
        return any(
            start < len(self._text) and self._start + start not in self._token_positions
            for start in starts
        )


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
