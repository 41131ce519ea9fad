"""Closes a thought that has used up its tokens, by allowing only those that end it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from aioinfer.text.formats import (
    ANALYSIS,
    CHANNEL,
    END,
    MENTION,
    MESSAGE,
    START,
    Formats,
    Thinking,
    any_of,
)
from aioinfer.text.tokenizer import Tokenizer

_MENTION = re.compile(MENTION.encode() + rb"\Z")


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    """Between the marks."""
    opener: bytes
    """Empty if the prompt has opened the thought."""
    opener_token: bytes
    """The token that the opener starts with, if it has one."""
    closer: bytes
    is_closer_token: bool
    endings: Sequence[Sequence[int]]
    """The model has to write one of these."""
    token_bytes: Callable[[int], bytes]

    @classmethod
    def of(
        cls, tokens: int, tokenizer: Tokenizer, formats: Formats, thinking: Thinking, calls: bool
    ) -> Self | None:
        """None where there can be no thought."""
        reasoning = ANALYSIS if formats.has_channels else formats.reasoning
        if reasoning is None or thinking == "never":
            return None
        endings = [reasoning.closer]
        if formats.has_channels:  # where the next message could be a thought again
            channels = [f"final{MESSAGE}", *(["commentary"] if calls else ())]
            endings = [END + START + CHANNEL + channel for channel in channels]
        opener_token = any_of(formats.tokens).match(reasoning.opener)
        return cls(
            tokens,
            reasoning.opener.encode() if thinking == "may" else b"",
            opener_token[0].encode() if opener_token else b"",
            reasoning.closer.encode(),
            reasoning.closer in formats.tokens,
            tokenizer.encode_all(endings, add_special_tokens=False),
            tokenizer.token_bytes,
        )


class ThoughtCounter:
    """One reply's way through its budget."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self.is_over = False
        """The thought has ended, or the reply has begun without one."""
        self._budget = budget
        self._is_open = not budget.opener
        self._left = budget.tokens
        self._tail = b""
        self._endings: Sequence[Sequence[int]] = ()  # what is left of them, once one has begun

    def due(self) -> list[int]:
        """The tokens of which one should come next, or none if any may."""
        if self.is_over or not self._is_open or self._left > 0:
            return []
        if _MENTION.search(self._tail):  # where the closer would be read as text
            return []
        return [ending[0] for ending in self._endings or self._budget.endings]

    def feed(self, token: int) -> None:
        if self.is_over:
            return
        budget = self._budget
        if token in self.due():
            self._endings = [x[1:] for x in self._endings or budget.endings if x[0] == token]
            self.is_over = not all(self._endings)
            return
        self._endings = ()
        text = self._tail + budget.token_bytes(token)
        if self._is_open:
            self._left -= 1
        else:
            text = text.lstrip()
            is_spelled = bool(text) and not text.startswith(budget.opener_token)
            self._is_open = text.startswith(budget.opener)
            self.is_over = is_spelled or not (self._is_open or budget.opener.startswith(text))
        if self._is_open:
            overlap = 0 if budget.is_closer_token else len(budget.closer) - 1
            at = text.find(budget.closer, max(0, len(self._tail) - overlap))
            self.is_over = at >= 0 and not _MENTION.search(text, 0, at)
            text = text[-len(budget.closer) - 2 :]
        self._tail = text
