"""Follows replies through their grammars, and says which tokens may come next."""

import copy
import os
import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from aioinfer.text.formats import Formats
from aioinfer.text.grammar.budget import ThinkingBudget, ThoughtCounter
from aioinfer.text.grammar.refusals import brief
from aioinfer.text.tokenizer import Tokenizer

MASK_SECONDS = 0.02
OVERRUN_SECONDS = 0.25
"""How far a grammar's masks may run over, in all. llguidance's own budgets miss ambiguous ones."""
STEP_SECONDS = 0.25
"""What slow masks may take of one step. Past eight times that, no more are even tried."""
_BATCH = 32
_TOO_SLOW = f"it takes over {MASK_SECONDS * 1000:g} ms for each token, or too long beside others"


class Vocabulary:
    """A model's tokens as llguidance sees them. Building one blocks.

    It is made from the tokens' bytes, because llguidance holds the GIL five times as long to read
    a tokenizer.json. Markers count as text even if they are special: that is how replies are read.
    """

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, size: int, eos_ids: Collection[int]
    ) -> None:
        self.eos_ids = frozenset(eos_ids)
        self.marker_ids = {
            token.content: id
            for id, token in tokenizer.backend.get_added_tokens_decoder().items()
            if id < size and id not in self.eos_ids and formats.has_mark(token.content)
        }
        special = (tokenizer.special_ids - set(self.marker_ids.values())) | self.eos_ids
        self._tokenizer = tokenizer
        # These three, and being callable, are what llguidance asks of a tokenizer.
        self.eos_token_id = min(self.eos_ids)
        self.special_token_ids = sorted(id for id in special if id < size)
        # An empty token is never allowed. 0xFF is in no text, and starts llguidance's special ones.
        self.tokens = [b"" if b"\xff" in x else x for x in map(tokenizer.token_bytes, range(size))]
        self.native = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(self.eos_ids))
        self.only_eos = np.zeros(-(-size // 32), "<u4")
        for id in self.eos_ids:
            self.only_eos[id // 32] |= 1 << id % 32
        self.executor = LLExecutor(max(1, min(4, (os.cpu_count() or 1) // 4)))

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class Grammar:
    def __init__(self, initial: LLMatcher, vocabulary: Vocabulary) -> None:
        self.initial = initial
        self.vocabulary = vocabulary
        self.spent = False
        """A reply failed. All share a lexer, which stays broken if it has reached a limit."""
        self.overrun = 0.0

    def start(self) -> "Matcher":
        return Matcher(self)


class _GrammarState:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.ended = False
        self.problem: str | None = None
        self.watched = False
        """It was in a slow batch, so it is timed alone until it proves quick."""
        self._native: LLMatcher | None = None

    @property
    def native(self) -> LLMatcher:
        if self._native is None:
            self._native = self.grammar.initial.deep_copy()
        return self._native

    def fork(self) -> "_GrammarState":
        fork = copy.copy(self)
        fork._native = self.native.deep_copy()
        return fork

    def charge(self, seconds: float) -> None:
        self.grammar.overrun = max(0.0, self.grammar.overrun + seconds - MASK_SECONDS)
        self.watched = seconds > MASK_SECONDS / 2
        if seconds > MASK_SECONDS and self.grammar.overrun > OVERRUN_SECONDS:
            self.problem = _TOO_SLOW


_Work = Mapping[int, tuple[_GrammarState, Sequence[int]]]
"""By row, with the new tokens."""


class Matcher:
    """What limits one reply's tokens. Only `fill_masks` changes it."""

    def __init__(self, grammar: Grammar | None, budget: ThinkingBudget | None = None) -> None:
        self.state = _GrammarState(grammar) if grammar else None
        self.counter = ThoughtCounter(budget) if budget else None

    @property
    def is_over(self) -> bool:
        """It allows every token from here on."""
        return self.state is None and (self.counter is None or self.counter.is_over)

    def fork(self) -> "Matcher | None":
        """One that can be fed drafts. A slow or failed grammar has none."""
        state, fork = self.state, Matcher(None)
        if state is not None and (state.watched or state.problem):
            return None
        fork.state, fork.counter = state and state.fork(), copy.copy(self.counter)
        return fork


def fill_masks(
    work: Sequence[tuple[Matcher, Sequence[int]]], vocab_size: int
) -> tuple[bytes, dict[int, str]]:
    """Feed each matcher its new tokens. Returns their masks, and the problems by index.

    Bit t of a mask, little-endian, allows token t. A grammar that has finished or failed allows
    only EOS.
    """
    masks = np.full((len(work), -(-vocab_size // 32)), 0xFFFFFFFF, "<u4")
    grammars = {row: (x.state, tokens) for row, (x, tokens) in enumerate(work) if x.state}
    problems = _follow_grammars(grammars, masks) if grammars else {}
    for mask, (matcher, tokens) in zip(masks, work, strict=True):
        if counter := matcher.counter:
            for token in tokens:
                counter.feed(token)
            # A grammar does not let a thought end in the middle of a character.
            if due := [token for token in counter.due() if mask[token // 32] >> token % 32 & 1]:
                mask[:] = 0
                for token in due:
                    mask[token // 32] |= 1 << token % 32
    return masks.tobytes(), problems


def mask_drafts(
    matchers: Sequence[Matcher], bits: bytes, drafts: Sequence[Sequence[int]], vocab_size: int
) -> tuple[bytes, list[int]]:
    """Put after each of the masks in `bits` one for each draft, as far as the drafts are allowed.

    Also return how many that is for each matcher. The matchers stay as they are.
    """
    size = len(bits) // len(matchers)
    masks = [[bits[start : start + size]] for start in range(0, len(bits), size)]
    forks = {row: x for row, each in enumerate(matchers) if drafts[row] and (x := each.fork())}
    for at in range(max(map(len, drafts))):
        tokens = {row: drafts[row][at] for row in forks if at < len(drafts[row])}
        rows = [row for row, token in tokens.items() if masks[row][at][token // 8] >> token % 8 & 1]
        bits, problems = fill_masks([(forks[row], [tokens[row]]) for row in rows], vocab_size)
        for index, row in enumerate(rows):
            if index not in problems:
                masks[row].append(bits[index * size : (index + 1) * size])
        forks = {row: forks[row] for row in rows if len(masks[row]) > at + 1}
    return b"".join(mask for own in masks for mask in own), [len(own) - 1 for own in masks]


def _follow_grammars(work: _Work, masks: NDArray[np.uint32]) -> dict[int, str]:
    """The GIL is dropped for whole batches, since each retaking may have to wait."""
    vocabulary = next(iter(work.values()))[0].grammar.vocabulary
    together: list[int] = []
    alone: list[int] = []
    for row, (state, _) in work.items():
        if state.problem is None:
            (alone if state.watched else together).append(row)
    for start in range(0, len(together), _BATCH):
        batch, began = together[start : start + _BATCH], time.perf_counter()
        _advance(work, batch, masks, vocabulary)
        if time.perf_counter() - began > MASK_SECONDS + len(batch) * 0.001:
            for row in batch:
                work[row][0].watched = True
            alone += together[start + _BATCH :]
            break
    _advance_slow(work, alone, masks, vocabulary)
    problems = {}
    for row, (state, _) in work.items():
        if state.problem is None and state.native.is_error():
            state.problem = brief(state.native.get_error())
        if state.problem is not None:
            problems[row] = state.problem
            state.grammar.spent = True
            masks[row] = vocabulary.only_eos
    return problems


def _advance_slow(
    work: _Work, rows: list[int], masks: NDArray[np.uint32], vocabulary: Vocabulary
) -> None:
    """Every stream waits for these, so those that keep them waiting fail."""
    spent = 0.0
    for row in rows:
        state = work[row][0]
        if state.grammar.overrun > OVERRUN_SECONDS or spent > 8 * STEP_SECONDS:
            state.problem = _TOO_SLOW
            continue
        began = time.thread_time()  # llguidance does a batch of one on this thread
        _advance(work, [row], masks, vocabulary)
        state.charge(seconds := time.thread_time() - began)
        if state.watched and (spent := spent + seconds) > STEP_SECONDS:
            state.problem = _TOO_SLOW


def _advance(
    work: _Work, rows: list[int], masks: NDArray[np.uint32], vocabulary: Vocabulary
) -> None:
    if not rows:
        return
    feeds = [work[row] for row in rows]
    for at in range(max(len(tokens) for _, tokens in feeds)):
        fed = [
            (state, tokens[at]) for state, tokens in feeds if at < len(tokens) and not state.ended
        ]
        if fed:
            vocabulary.executor.consume_token_par([(state.native, token) for state, token in fed])
        for state, token in fed:
            state.ended = token in vocabulary.eos_ids
    vocabulary.executor.unsafe_compute_mask_ptr(
        [(work[row][0].native, row) for row in rows], masks.ctypes.data, masks[0].nbytes, len(masks)
    )
