"""The special tokens around a text or a pair, which truncation must leave in place."""

from dataclasses import dataclass, replace
from typing import Self

from aioinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Frame:
    """Special tokens, such as BOS, [CLS] and [SEP], and their places around one text or two."""

    parts: tuple[list[int], ...]
    """The tokens before each text, followed by the tokens after the last text."""
    marks_second: int | None = None
    """How many tokens before the second text have token type 1. None without token types."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> Self:
        """Find the frame that the tokenizer adds to `texts` texts, which is 1 or 2."""
        probe = tokenizer.backend.encode("a", "a" if texts == 2 else None)
        parts: list[list[int]] = [[] for _ in range(texts + 1)]
        part = 0
        for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                parts[part].append(token)
            else:
                part = text + 1
        marks_second = None
        if texts == 2 and 1 in probe.type_ids:
            marks_second = probe.sequence_ids.index(1) - probe.type_ids.index(1)
        frame = cls(tuple(parts), marks_second)
        return (
            frame.between(None, tokenizer.pretrained.eos_token_id) if tokenizer.adds_eos else frame
        )

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def between(self, first: int | None, last: int | None) -> Self:
        """Return a frame that starts with the token `first` and ends with the token `last`."""
        start, *middle, end = self.parts
        if first is not None and start[:1] != [first]:
            start = [first, *start]
        if last is not None and end[-1:] != [last]:
            end = [*end, last]
        return replace(self, parts=(start, *middle, end))

    def around(self, texts: list[list[int]]) -> list[int]:
        """Join the tokenized texts, with the frame's tokens around and between them."""
        tokens = self.parts[0].copy()
        for text, after in zip(texts, self.parts[1:], strict=True):
            tokens += text + after
        return tokens

    def second_segment(self, first: list[int]) -> int:
        """Return the position at which token type 1 starts, given the first text's tokens."""
        return len(self.parts[0]) + len(first) + len(self.parts[1]) - (self.marks_second or 0)

    def found_in(self, tokens: list[int]) -> tuple["Frame", list[int]]:
        """Split one text's tokens into the part of this frame that they have, and the rest."""
        start, end = self.parts
        start = start if tokens[: len(start)] == start else []
        end = end if tokens[len(start) :][-len(end) :] == end else []
        return Frame((start, end)), tokens[len(start) : len(tokens) - len(end)]


def lengths_within(room: int, first: int, second: int) -> tuple[int, int]:
    """Fit a pair's lengths into `room` tokens. The longer text is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
