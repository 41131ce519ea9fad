"""Enforces `thinking_token_budget`: once it is spent, only tokens that end the thought may come."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from aioinfer.text.formats import ANALYSIS, CHANNEL, END, MESSAGE, START
from aioinfer.text.parser import ReplyFormat
from aioinfer.text.syntax import MENTION, any_of
from aioinfer.text.tokenizer import Tokenizer

_MENTION = re.compile(MENTION.encode() + rb"\Z")


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    """The number of tokens that may stand between the opener and the closer."""
    opener: bytes
    """The thought's opener, or b"" if the prompt has already opened the thought."""
    opener_token: bytes
    """The mark's token that the opener starts with, or b"" if the opener is ordinary text."""
    closer: bytes
    is_closer_token: bool
    """Whether the closer starts with a mark's token, and so is text where it is spelled."""
    endings: Sequence[Sequence[int]]
    """The token sequences that end the thought, one of which is forced."""
    token_bytes: Callable[[int], bytes]

    @classmethod
    def of(cls, tokens: int, tokenizer: Tokenizer, reply: ReplyFormat) -> Self | None:
        """Build a request's budget. Returns None if its replies cannot have a thought."""
        formats = reply.formats
        reasoning = ANALYSIS if formats.has_channels else formats.reasoning
        if reasoning is None or reply.thinking == "never":
            return None
        endings = [reasoning.closer]
        if formats.has_channels:  # force the next header too, or it could open another thought
            channels = [f"final{MESSAGE}", *(["commentary"] if reply.tools else ())]
            endings = [END + START + CHANNEL + channel for channel in channels]
        opener = reasoning.opener.removeprefix(reply.lead).lstrip()
        opener_token = any_of(formats.tokens).match(opener)
        return cls(
            tokens,
            opener.encode() if reply.thinking == "may" else b"",
            opener_token[0].encode() if opener_token else b"",
            reasoning.closer.encode(),
            any_of(formats.tokens).match(reasoning.closer) is not None,
            tokenizer.encode_all(endings, add_special_tokens=False),
            tokenizer.token_bytes,
        )


class ThinkingCounter:
    """Counts one reply's thinking tokens against its budget."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self.is_over = False
        """Whether the thought has ended, or the reply has begun without one."""
        self._budget = budget
        self._is_open = not budget.opener
        self._num_tokens_left = budget.tokens
        self._tail = b""
        # Once an ending has begun, the rest of each ending that still matches.
        self._endings: Sequence[Sequence[int]] = ()

    def forced_tokens(self) -> list[int]:
        """Return the tokens of which one must come next, or [] if any token may."""
        if self.is_over or not self._is_open or self._num_tokens_left > 0:
            return []
        if _MENTION.search(self._tail):  # the parser would read a closer here as text
            return []
        return [ending[0] for ending in self._endings or self._budget.endings]

    def feed(self, token: int) -> None:
        if self.is_over:
            return
        budget = self._budget
        endings = [ending[1:] for ending in self._endings or budget.endings if ending[0] == token]
        if token in self.forced_tokens():
            self._endings = endings
            self.is_over = not all(endings)
            return
        # A closer of several tokens that the model has begun must go on where it is.
        is_mark = self._is_open and budget.is_closer_token and not _MENTION.search(self._tail)
        is_in_closer = is_mark and bool(endings)
        self._endings = endings if is_in_closer and all(endings) else ()
        text = self._tail + budget.token_bytes(token)
        if self._is_open:
            self._num_tokens_left -= 1
        else:
            text = text.lstrip()
            is_spelled = bool(text) and not text.startswith(budget.opener_token)
            self._is_open = text.startswith(budget.opener)
            self.is_over = is_spelled or not (self._is_open or budget.opener.startswith(text))
        if self._is_open:
            overlap = 0 if budget.is_closer_token and not is_in_closer else len(budget.closer) - 1
            index = text.find(budget.closer, max(0, len(self._tail) - overlap))
            self.is_over = index >= 0 and not _MENTION.search(text, 0, index)
            text = text[-len(budget.closer) - 2 :]
        self._tail = text
