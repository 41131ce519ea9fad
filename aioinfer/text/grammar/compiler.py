"""Compiles constraints into grammars, off the event loop, and remembers them."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from hashlib import blake2b

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits

from aioinfer.base.fairness import CLIENT, FairExecutor
from aioinfer.errors import RequestError
from aioinfer.text.formats import Formats
from aioinfer.text.grammar import trial
from aioinfer.text.grammar.constraints import Constraint, ContextFree, JsonObject, JsonSchema
from aioinfer.text.grammar.language import translate
from aioinfer.text.grammar.masks import Grammar, Vocabulary
from aioinfer.text.grammar.refusals import brief
from aioinfer.text.grammar.schemas import MAX_PROPERTIES
from aioinfer.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 64
CACHED_BYTES = 512 * 1024
"""Of constraints as JSON. A compiled one takes up to a hundred times as much."""
COMPILE_SECONDS = 10.0
"""From when a thread takes it up. A grammar that might not end at all has a `trial` first."""
MAX_CONSTRAINT_BYTES = 4 * 1024 * 1024
"""As JSON, with all descriptions."""

_SMALL = 16 * 1024
_COUNTED_GROUP = re.compile(r"\)\{\d")
_REHEARSED_TOKENS, _REHEARSAL_SECONDS = 256, 1.0
_BRACKET_ON_NEW_LINE = re.compile(r"(?m)^[ \t]*([{\[])")


@dataclass
class _Cached:
    task: asyncio.Task[Grammar | RequestError]
    size: int
    waiters: int = 0


class Grammars:
    """Large constraints have threads of their own, so that small ones never queue behind them."""

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._formats = formats
        self._vocab_size = vocab_size
        self._eos_ids = [id for id in eos_ids if 0 <= id < vocab_size]
        self._small = FairExecutor(4, "grammar-small")
        self._large = FairExecutor(2, "grammar-large")
        self._vocabulary: Future[Vocabulary] | None = None
        self._cache: OrderedDict[bytes, _Cached] = OrderedDict()

    async def compile(self, constraint: Constraint) -> Grammar:
        if not self._eos_ids:
            raise constraint.refusal("the model has no end-of-sequence token to finish with")
        try:
            encoded = msgspec.json.encode(constraint)
        except (ValueError, OverflowError, RecursionError):
            raise constraint.refusal("it is nested too deeply, or is not valid Unicode") from None
        if len(encoded) > MAX_CONSTRAINT_BYTES:
            raise constraint.refusal(f"it is larger than {MAX_CONSTRAINT_BYTES:,} bytes")
        key = blake2b(CLIENT.get().cache_scope.encode() + encoded).digest()
        cached = self._cache.pop(key, None)
        if cached is None or _is_stale(cached.task):
            pool = self._small if len(encoded) <= _SMALL else self._large
            cached = _Cached(asyncio.create_task(self._compile(constraint, pool)), len(encoded))
        self._make_room(cached.size)
        self._cache[key] = cached
        cached.waiters += 1
        try:
            # Shielded, because others may wait for it when this client has left.
            result = await asyncio.shield(cached.task)
        finally:
            cached.waiters -= 1
            if not cached.waiters:  # or clients that leave could queue any amount of work
                cached.task.cancel()
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.param, result.code)
        return result

    def close(self) -> None:
        for cached in self._cache.values():
            cached.task.cancel()
        self._cache.clear()
        self._small.shutdown(wait=False, cancel_futures=True)
        self._large.shutdown(wait=False, cancel_futures=True)

    def _make_room(self, size: int) -> None:
        size += sum(cached.size for cached in self._cache.values())
        while self._cache and (len(self._cache) >= CACHED_GRAMMARS or size > CACHED_BYTES):
            size -= self._cache.popitem(last=False)[1].size

    async def _compile(self, constraint: Constraint, pool: FairExecutor) -> Grammar | RequestError:
        """A refusal is returned, to be cached without the frames and the input that it holds."""
        if self._vocabulary is None:
            self._vocabulary = self._small.submit(
                Vocabulary, self._tokenizer, self._formats, self._vocab_size, self._eos_ids
            )
        vocabulary = await asyncio.shield(asyncio.wrap_future(self._vocabulary))
        loop, started = asyncio.get_running_loop(), asyncio.Event()

        def build() -> Grammar:
            loop.call_soon_threadsafe(started.set)
            return self._build(constraint, vocabulary)

        job = loop.run_in_executor(pool, build)
        job.add_done_callback(lambda _: started.set())  # `close` cancels those that wait
        try:
            await started.wait()
            return await asyncio.wait_for(job, COMPILE_SECONDS)
        except RequestError as error:
            return RequestError(str(error), error.param)
        except TimeoutError:
            late = constraint.refusal(
                f"it was not compiled within {COMPILE_SECONDS:g} s. Simplify it, or try again"
            )
            late.code = "grammar_timeout"
            return late
        finally:
            job.cancel()

    def _build(self, constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
        try:
            text = translate(constraint, self._formats, vocabulary.marker_ids)
        except RecursionError:
            raise constraint.refusal("it is nested too deeply") from None
        is_doubtful = isinstance(constraint.output, ContextFree) or _COUNTED_GROUP.search(text)
        if is_doubtful and not trial.survives(text):
            raise constraint.refusal("it expands too far. Repeat fewer parts that can be empty")
        # Each optional property of an object takes four items.
        limits = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES, verbose_errors=False)
        initial = LLMatcher(vocabulary.native, text, log_level=0, limits=limits)
        if constraint.prefill:
            _continue(initial, constraint, vocabulary)
        # Some grammars fail only at the first mask, which is also the slowest.
        initial.compute_bitmask()
        if initial.is_error():
            raise constraint.refusal(brief(initial.get_error()))
        if warnings := initial.get_grammar_warnings():
            raise constraint.refusal(brief(warnings[0]))
        if is_doubtful and (problem := _rehearse(initial.deep_copy())):
            raise constraint.refusal(f"a reply could not be followed to its end ({problem})")
        return Grammar(initial, vocabulary)


def _rehearse(matcher: LLMatcher) -> str:
    """An ambiguous repeat such as `(\\w+\\s?){100}` compiles, and outgrows its lexer only later."""
    random, deadline = np.random.default_rng(0), time.thread_time() + _REHEARSAL_SECONDS
    for _ in range(_REHEARSED_TOKENS):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_stopped() or time.thread_time() > deadline:
            break
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
        matcher.consume_token(int(random.choice(allowed)))
    return brief(matcher.get_error()) if matcher.is_error() else ""


def _continue(matcher: LLMatcher, constraint: Constraint, vocabulary: Vocabulary) -> None:
    """A prefill that does not begin the output is a lead-in, such as a code fence."""
    prefill = constraint.prefill
    is_json = isinstance(constraint.output, JsonObject | JsonSchema)
    bracket = _BRACKET_ON_NEW_LINE.search(prefill) if is_json else None
    tokens = vocabulary.native.greedy_tokenize(prefill[bracket.start(1) :] if bracket else prefill)
    if matcher.validate_tokens(tokens) == len(tokens):
        matcher.consume_tokens(tokens)
    elif bracket and not prefill[: bracket.start(1)].strip() and not matcher.is_error():
        raise constraint.refusal("the message to be continued begins JSON that cannot fit it")


def _is_stale(task: asyncio.Task[Grammar | RequestError]) -> bool:
    if not task.done():
        return task.cancelling() > 0
    if task.cancelled() or task.exception():
        return True
    result = task.result()
    return result.spent if isinstance(result, Grammar) else result.code == "grammar_timeout"
