"""Reads text that arrives in pieces as if it were whole.

Each reading method is a generator, which yields while its result depends on text that has not
arrived. A parser that is built from them therefore cannot tell how the text was split, with one
exception: a mark that the vocabulary has as a token counts only where one piece holds it whole.
Spelled over several pieces, it is text.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from aioinfer.text.stops import StopFinder
from aioinfer.text.syntax import MENTION, any_of, words_of

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A generator that yields to wait for more text, and then returns its result."""
Write = Callable[[str], object]

SPACES = " \t\r\n"
SPACE = re.compile(f"[{SPACES}]*")
NAME = re.compile(r"[-\w.:/]*")
"""The characters of a tool's name, a call's id or a tag's name."""

_MENTION = re.compile(MENTION)
_LOOK_BEHIND = 2  # characters that `_MENTION` matches


class Reader:
    """A cursor in a reply's text, with backtracking.

    `take_*` methods consume text, and `copy_*` methods also pass it on as it arrives.
    """

    def __init__(self, tokens: frozenset[str] = frozenset()) -> None:
        """`tokens` are the marks that the vocabulary has as tokens."""
        self.ended = False
        """Whether all of the text has arrived."""
        self.is_cut = False
        """The reply was cut short, so the start of a mark at its very end is not shown as text."""
        self.furthest = 0
        """The furthest position from which the reader has rewound."""
        self._text = ""
        self._offset = 0  # the position of `_text` in the whole reply
        self._cursor = 0  # an index into `_text`
        self._history: list[str] = []  # the text before `_text`, kept while a checkpoint is open
        self._num_checkpoints = 0
        self._stops: StopFinder | None = None
        self._tokens = any_of(tokens)
        self._min_token_length = min(map(len, tokens), default=sys.maxsize)
        self._token_positions: set[int] = set()
        self._num_added = 0  # characters so far, including those that `_stops` holds back

    @property
    def position(self) -> int:
        return self._offset + self._cursor

    @property
    def is_cut_here(self) -> bool:
        """Whether the cursor is at the end of a reply that was cut short."""
        return self.is_cut and self._cursor == len(self._text)

    @property
    def is_at_mention(self) -> bool:
        """Whether the cursor is right after the backtick that opens inline code."""
        return bool(_MENTION.match(self._text, max(0, self._cursor - _LOOK_BEHIND), self._cursor))

    def has_token(self, mark: str) -> bool:
        """Whether `mark` has a token of its own, by which it can be told from a quotation."""
        return bool(self._tokens.search(mark))

    def add(self, text: str) -> None:
        """Append the text of one token."""
        if len(text) >= self._min_token_length and self._tokens.search(text):
            found = self._tokens.finditer(text)
            self._token_positions.update(self._num_added + token.start() for token in found)
        self._num_added += len(text)
        if self._stops:
            text = self._stops.feed(text, self.ended)
        if (num_consumed := self._cursor - _LOOK_BEHIND) > 0:
            if self._num_checkpoints:
                self._history.append(self._text[:num_consumed])
            self._text = self._text[num_consumed:] + text
            self._offset += num_consumed
            self._cursor = _LOOK_BEHIND
        else:
            self._text += text

    def stop_at(self, stops: StopFinder | None) -> None:
        """Pass all unread and future text through `stops` first."""
        if stops and not self._stops:
            self._stops = stops
            self._text = self._text[: self._cursor] + stops.feed(
                self._text[self._cursor :], self.ended
            )

    @contextmanager
    def checkpoint(self) -> Iterator[int]:
        """Yield the current position, and keep the text so that the block can `rewind` to it."""
        self._num_checkpoints += 1
        try:
            yield self.position
        finally:
            self._num_checkpoints -= 1
            if not self._num_checkpoints:
                self._history.clear()

    def rewind(self, position: int) -> None:
        self.furthest = max(self.furthest, self.position)
        pieces = [self._text]
        while self._history and self._offset > position - _LOOK_BEHIND:
            pieces.append(self._history.pop())
            self._offset -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._cursor = position - self._offset

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Run `reading`, and rewind if it finds nothing, unless it ran into the reply's cut."""
        with self.checkpoint() as start:
            found = yield from reading
            if not (found or self.is_cut_here):
                self.rewind(start)
        return found

    def lookahead(self, reading: Reading[T]) -> Reading[T]:
        """Like `attempt`, but also rewind if `reading` finds something."""
        with self.checkpoint() as start:
            if found := (yield from self.attempt(reading)):
                self.rewind(start)
        return found

    def take_to(self, position: int) -> str:
        """Take the text up to `position`, from which the reader has rewound before."""
        start = self._cursor
        self._cursor = position - self._offset
        return self._text[start : self._cursor]

    def take_rest(self) -> str:
        """Take all of the text that has arrived."""
        rest = self._text[self._cursor :]
        self._cursor = len(self._text)
        return rest

    def peek(self) -> Reading[str]:
        """Return the next character, or "" at the end."""
        while self._cursor == len(self._text) and not self.ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def is_next(self, mark: str, or_spelled: bool = False) -> Reading[bool]:
        """Whether `mark` comes next. With `or_spelled`, it need not be written as its token."""
        while (ahead := self._text[self._cursor : self._cursor + len(mark)]) != mark:
            if self.ended or not mark.startswith(ahead):
                return False
            yield
        return or_spelled or not self._is_spelled(mark, self._cursor)

    def take(self, mark: str, or_spelled: bool = False) -> Reading[bool]:
        """Take `mark` if it comes next. At a cut, consume the start of it, but return False."""
        if found := (yield from self.is_next(mark, or_spelled)):
            self._cursor += len(mark)
        elif self.is_cut and mark[:-1].startswith(
            self._text[self._cursor : self._cursor + len(mark)]
        ):
            self._cursor = len(self._text)
        return found

    def take_words(self, text: str, or_spelled: bool = False) -> Reading[bool]:
        """Take each word of a pattern's literal text, and any whitespace before it."""
        for word in words_of(text):
            yield from self.take_while(SPACE)
            if not (yield from self.take(word, or_spelled)):
                return False
        return True

    def is_at_end(self) -> Reading[bool]:
        """Take any whitespace, and tell whether the reply ends after it."""
        yield from self.take_while(SPACE)
        return not (yield from self.peek())

    def copy_while(self, pattern: re.Pattern[str], write: Write) -> Reading[None]:
        """Copy the characters that match `pattern`, which is a character class with a star."""
        while True:
            match = pattern.match(self._text, self._cursor)
            assert match
            self._cursor = match.end()
            write(match[0])
            if self._cursor < len(self._text) or self.ended:
                return
            yield

    def take_while(self, pattern: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_while(pattern, pieces.append)
        return "".join(pieces)

    def copy_until(self, marks: tuple[str, ...], write: Write) -> Reading[str]:
        """Copy up to the first of the marks. Return that mark, unconsumed, or "" at the end."""
        search = _mark_or_prefix(marks).search
        while True:
            match = search(self._text, self._cursor)
            while match and not self._may_be_mark(match, marks):
                match = search(self._text, match.start() + 1)
            stop = match.start() if match else len(self._text)
            write(self._text[self._cursor : stop])
            self._cursor = stop
            if match and match[0] in marks and not self._may_grow(match, marks):
                return match[0]
            if self.ended:
                self._cursor = len(self._text)
                return ""
            yield

    def take_until(self, marks: tuple[str, ...]) -> Reading[tuple[str, str]]:
        """Like `copy_until`, but return the text along with the mark."""
        pieces: list[str] = []
        mark = yield from self.copy_until(marks, pieces.append)
        return "".join(pieces), mark

    def _may_be_mark(self, match: re.Match[str], marks: tuple[str, ...]) -> bool:
        """Whether a match is one of the marks, or the start of one that may still be completed."""
        found = match[0]
        # At a cut, letters that could start a mark such as `call:` more likely end a word.
        if self.ended and found not in marks and (not self.is_cut or found[0].isalnum()):
            return False
        return any(x.startswith(found) and not self._is_spelled(x, match.start()) for x in marks)

    def _may_grow(self, match: re.Match[str], marks: tuple[str, ...]) -> bool:
        """Whether a mark at the end of the text may still prove to be the start of a longer one."""
        if match.end() < len(self._text) or (self.ended and not self.is_cut):
            return False
        return any(x != match[0] and x.startswith(match[0]) for x in marks)

    def _is_spelled(self, mark: str, at: int) -> bool:
        """Whether the text at `at` has ordinary tokens where `mark` has a token of its own."""
        if len(mark) < self._min_token_length:
            return False
        starts = (at + token.start() for token in self._tokens.finditer(mark))
        return any(
            start < len(self._text) and self._offset + start not in self._token_positions
            for start in starts
        )


def read_whole(text: str, read: Callable[[Reader], Reading[T]]) -> T:
    """Run a reading function on a text that is already complete."""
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
def _mark_or_prefix(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for any of the marks, or for the start of one at the end of the text."""
    patterns = [
        re.escape(mark[0]) + "".join(rf"(?:{re.escape(letter)}|\Z)" for letter in mark[1:])
        for mark in marks
    ]
    return re.compile("|".join(patterns))
