"""Advances replies through their grammars, and computes the bitmasks of their allowed tokens."""

import copy
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from aioinfer.text.formats import Formats
from aioinfer.text.grammar.budget import ThinkingBudget, ThinkingCounter
from aioinfer.text.grammar.refusals import short_error
from aioinfer.text.tokenizer import Tokenizer

MASK_SECONDS = 0.02
"""The time that one token's mask may take."""
OVERRUN_SECONDS = 0.25
"""How far a grammar's masks may exceed MASK_SECONDS in total.

llguidance's own limits do not catch ambiguous grammars.
"""
STEP_SECONDS = 0.25
"""The time that slow masks may take in one step. Past eight times that, the rest fail untried."""
_BATCH_SIZE = 32
_TOO_SLOW = f"it takes over {MASK_SECONDS * 1000:g} ms for each token, or too long beside others"


class Vocabulary:
    """A model's tokens as llguidance sees them. Building one blocks.

    It is built from the tokens' bytes, because llguidance holds the GIL five times as long to read
    a tokenizer.json. Marks count as text even if they are special tokens, since the parser reads
    them as text.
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
        # llguidance needs these three attributes of a tokenizer, and `__call__`.
        self.eos_token_id = min(self.eos_ids)
        self.special_token_ids = sorted(id for id in special if id < size)
        # llguidance never allows an empty token. It reserves 0xFF, which is in no UTF-8 text, for
        # special tokens.
        self.tokens = [b"" if b"\xff" in x else x for x in map(tokenizer.token_bytes, range(size))]
        self.native = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(self.eos_ids))
        self.only_eos = _mask_of(self.eos_ids, -(-size // 32))
        self.executor = LLExecutor(max(1, min(4, (os.cpu_count() or 1) // 4)))

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class Grammar:
    """A compiled constraint, shared by all replies that have it."""

    def __init__(self, initial: LLMatcher, vocabulary: Vocabulary) -> None:
        self.initial = initial
        self.vocabulary = vocabulary
        self.has_failed = False
        """A reply failed. All replies share a lexer, which stays broken after reaching a limit."""
        self.overrun_seconds = 0.0

    def start(self) -> "Matcher":
        return Matcher(self)


class _GrammarState:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.ended = False
        self.problem: str | None = None
        self.is_suspect = False
        """The reply was in a slow batch, so its masks are timed alone until they prove quick."""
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
        """Record the time of one mask, and fail the reply if its grammar is too slow."""
        self.grammar.overrun_seconds = max(
            0.0, self.grammar.overrun_seconds + seconds - MASK_SECONDS
        )
        self.is_suspect = seconds > MASK_SECONDS / 2
        if seconds > MASK_SECONDS and self.grammar.overrun_seconds > OVERRUN_SECONDS:
            self.problem = _TOO_SLOW


_Work = Mapping[int, tuple[_GrammarState, Sequence[int]]]
"""Maps a row of the masks to its grammar state and its new tokens."""


class Matcher:
    """One reply's grammar and thinking budget. Only `fill_masks` advances it."""

    def __init__(self, grammar: Grammar | None, budget: ThinkingBudget | None = None) -> None:
        self.state = _GrammarState(grammar) if grammar else None
        self.counter = ThinkingCounter(budget) if budget else None

    @property
    def is_over(self) -> bool:
        """Whether every token is allowed from here on."""
        return self.state is None and (self.counter is None or self.counter.is_over)

    def fork(self) -> "Matcher | None":
        """Return a copy that can be fed draft tokens, or None if the grammar is slow or failed."""
        state = self.state
        if state is not None and (state.is_suspect or state.problem):
            return None
        fork = Matcher(None)
        fork.state = state and state.fork()
        fork.counter = copy.copy(self.counter)
        return fork


def fill_masks(
    work: Sequence[tuple[Matcher, Sequence[int]]], vocab_size: int
) -> tuple[bytes, dict[int, str]]:
    """Feed each matcher its new tokens. Return their masks, and the errors by row.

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
            # The grammar comes first: it does not let a thought end in the middle of a character.
            if forced := [x for x in counter.forced_tokens() if mask[x // 32] >> x % 32 & 1]:
                mask[:] = _mask_of(forced, len(mask))
    return masks.tobytes(), problems


def mask_drafts(
    matchers: Sequence[Matcher], bits: bytes, drafts: Sequence[Sequence[int]], vocab_size: int
) -> tuple[bytes, list[int]]:
    """After each mask in `bits`, insert the mask that follows each of its row's draft tokens.

    A row stops at the first draft token that its grammar forbids. Also return the number of allowed
    draft tokens in each row. The matchers are left unchanged.
    """
    size = len(bits) // len(matchers)
    masks = [[bits[start : start + size]] for start in range(0, len(bits), size)]
    forks = {row: x for row, each in enumerate(matchers) if drafts[row] and (x := each.fork())}
    for position in range(max(map(len, drafts))):
        tokens = {row: drafts[row][position] for row in forks if position < len(drafts[row])}
        rows = [
            row
            for row, token in tokens.items()
            if masks[row][position][token // 8] >> token % 8 & 1
        ]
        bits, problems = fill_masks([(forks[row], [tokens[row]]) for row in rows], vocab_size)
        for index, row in enumerate(rows):
            if index not in problems:
                masks[row].append(bits[index * size : (index + 1) * size])
        forks = {row: forks[row] for row in rows if len(masks[row]) > position + 1}
    return b"".join(mask for own in masks for mask in own), [len(own) - 1 for own in masks]


def _mask_of(tokens: Iterable[int], num_words: int) -> NDArray[np.uint32]:
    mask = np.zeros(num_words, "<u4")
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


def _follow_grammars(work: _Work, masks: NDArray[np.uint32]) -> dict[int, str]:
    """Fill the rows of `masks` that have a grammar, and return the errors by row.

    Rows go to llguidance in batches, since every return from it may have to wait for the GIL.
    """
    vocabulary = next(iter(work.values()))[0].grammar.vocabulary
    batched: list[int] = []
    alone: list[int] = []
    for row, (state, _) in work.items():
        if state.problem is None:
            (alone if state.is_suspect else batched).append(row)
    for start in range(0, len(batched), _BATCH_SIZE):
        batch = batched[start : start + _BATCH_SIZE]
        start_time = time.perf_counter()
        _advance(work, batch, masks, vocabulary)
        if time.perf_counter() - start_time > MASK_SECONDS + len(batch) * 0.001:
            for row in batch:
                work[row][0].is_suspect = True
            alone += batched[start + _BATCH_SIZE :]
            break
    _advance_slow(work, alone, masks, vocabulary)
    problems = {}
    for row, (state, _) in work.items():
        if state.problem is None and state.native.is_error():
            state.problem = short_error(state.native.get_error())
        if state.problem is not None:
            problems[row] = state.problem
            state.grammar.has_failed = True
            masks[row] = vocabulary.only_eos
    return problems


def _advance_slow(
    work: _Work, rows: list[int], masks: NDArray[np.uint32], vocabulary: Vocabulary
) -> None:
    """Advance and time suspect rows one by one. All streams wait for them, so slow ones fail."""
    total_seconds = 0.0
    for row in rows:
        state = work[row][0]
        if state.grammar.overrun_seconds > OVERRUN_SECONDS or total_seconds > 8 * STEP_SECONDS:
            state.problem = _TOO_SLOW
            continue
        start_time = time.thread_time()  # llguidance runs a batch of one on this thread
        _advance(work, [row], masks, vocabulary)
        state.charge(seconds := time.thread_time() - start_time)
        if state.is_suspect and (total_seconds := total_seconds + seconds) > STEP_SECONDS:
            state.problem = _TOO_SLOW


def _advance(
    work: _Work, rows: list[int], masks: NDArray[np.uint32], vocabulary: Vocabulary
) -> None:
    """Feed the rows their new tokens, and compute their masks, in llguidance's thread pool."""
    if not rows:
        return
    feeds = [work[row] for row in rows]
    for index in range(max(len(tokens) for _, tokens in feeds)):
        fed = [
            (state, tokens[index])
            for state, tokens in feeds
            if index < len(tokens) and not state.ended
        ]
        if fed:
            vocabulary.executor.consume_token_par([(state.native, token) for state, token in fed])
        for state, token in fed:
            state.ended = token in vocabulary.eos_ids
    vocabulary.executor.unsafe_compute_mask_ptr(
        [(work[row][0].native, row) for row in rows], masks.ctypes.data, masks[0].nbytes, len(masks)
    )
