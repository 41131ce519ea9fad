"""Compiles constraints into grammars, off the event loop, and caches them."""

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
from aioinfer.text.grammar.refusals import short_error
from aioinfer.text.grammar.schemas import MAX_PROPERTIES
from aioinfer.text.tokenizer import Tokenizer

MAX_CACHED_GRAMMARS = 64
MAX_CACHED_BYTES = 512 * 1024
"""The total size of cached constraints as JSON. A compiled one takes up to 100 times as much."""
COMPILE_SECONDS = 10.0
"""The time limit for compiling, not counting the queue.

A thread cannot be stopped, so a grammar that might never finish runs in a `trial` first.
"""
MAX_CONSTRAINT_BYTES = 4 * 1024 * 1024
"""The size limit for one constraint as JSON, including all descriptions."""

MAX_SMALL_BYTES = 16 * 1024
_COUNTED_GROUP = re.compile(r"\)\{\d")
_WALK_TOKENS = 256
_WALK_SECONDS = 1.0
_BRACKET_ON_NEW_LINE = re.compile(r"(?m)^[ \t]*([{\[])")


@dataclass
class _CacheEntry:
    task: asyncio.Task[Grammar | RequestError]
    size: int
    num_waiters: int = 0


class Grammars:
    """Compiles grammars on threads, and keeps the latest in an LRU cache.

    Large constraints have threads of their own, so that small ones never queue behind them.
    """

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._formats = formats
        self._vocab_size = vocab_size
        self._eos_ids = [id for id in eos_ids if 0 <= id < vocab_size]
        self._small_pool = FairExecutor(4, "grammar-small")
        self._large_pool = FairExecutor(2, "grammar-large")
        self._vocabulary: Future[Vocabulary] | None = None
        self._cache: OrderedDict[bytes, _CacheEntry] = OrderedDict()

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
            pool = self._small_pool if len(encoded) <= MAX_SMALL_BYTES else self._large_pool
            cached = _CacheEntry(asyncio.create_task(self._compile(constraint, pool)), len(encoded))
        self._evict_for(cached.size)
        self._cache[key] = cached
        cached.num_waiters += 1
        try:
            # The task is shielded, because other requests may still wait for it after this one
            # leaves.
            result = await asyncio.shield(cached.task)
        finally:
            cached.num_waiters -= 1
            # Cancel unwanted work, or clients that leave could queue any amount of it.
            if not cached.num_waiters:
                cached.task.cancel()
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.param, result.code)
        return result

    def close(self) -> None:
        for cached in self._cache.values():
            cached.task.cancel()
        self._cache.clear()
        self._small_pool.shutdown(wait=False, cancel_futures=True)
        self._large_pool.shutdown(wait=False, cancel_futures=True)

    def _evict_for(self, size: int) -> None:
        size += sum(cached.size for cached in self._cache.values())
        while self._cache and (len(self._cache) >= MAX_CACHED_GRAMMARS or size > MAX_CACHED_BYTES):
            size -= self._cache.popitem(last=False)[1].size

    async def _compile(self, constraint: Constraint, pool: FairExecutor) -> Grammar | RequestError:
        """Return a refusal instead of raising it, so that no traceback keeps the input in the
        cache.
        """
        if self._vocabulary is None:
            self._vocabulary = self._small_pool.submit(
                Vocabulary, self._tokenizer, self._formats, self._vocab_size, self._eos_ids
            )
        vocabulary = await asyncio.shield(asyncio.wrap_future(self._vocabulary))
        loop = asyncio.get_running_loop()
        started = asyncio.Event()

        def build() -> Grammar:
            loop.call_soon_threadsafe(started.set)
            return self._build(constraint, vocabulary)

        job = loop.run_in_executor(pool, build)
        job.add_done_callback(lambda _: started.set())  # `close` cancels jobs before they start
        try:
            await started.wait()
            return await asyncio.wait_for(job, COMPILE_SECONDS)
        except RequestError as error:
            return RequestError(str(error), error.param)
        except TimeoutError:
            timeout = constraint.refusal(
                f"it was not compiled within {COMPILE_SECONDS:g} s. Simplify it, or try again"
            )
            timeout.code = "grammar_timeout"
            return timeout
        finally:
            job.cancel()

    def _build(self, constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
        try:
            text = translate(constraint, self._formats, vocabulary.marker_ids)
        except RecursionError:
            raise constraint.refusal("it is nested too deeply") from None
        is_risky = isinstance(constraint.output, ContextFree) or _COUNTED_GROUP.search(text)
        if is_risky and not trial.survives(text):
            raise constraint.refusal("it expands too far. Repeat fewer parts that can be empty")
        # Each optional property of an object takes four items in a row of the Earley parser.
        limits = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES, verbose_errors=False)
        initial = LLMatcher(vocabulary.native, text, log_level=0, limits=limits)
        if constraint.lead:
            initial.consume_tokens(vocabulary(constraint.lead))
        if constraint.prefill:
            _consume_prefill(initial, constraint, vocabulary)
        # Some grammars fail only at the first mask, which is also the slowest.
        initial.compute_bitmask()
        if initial.is_error():
            raise constraint.refusal(short_error(initial.get_error()))
        if warnings := initial.get_grammar_warnings():
            raise constraint.refusal(short_error(warnings[0]))
        if is_risky and (problem := _random_walk(initial.deep_copy())):
            raise constraint.refusal(f"a reply could not be followed to its end ({problem})")
        return Grammar(initial, vocabulary)


def _random_walk(matcher: LLMatcher) -> str:
    """Feed random allowed tokens to a matcher. Return its error, or "" if it has none.

    An ambiguous repeat such as `(\\w+\\s?){100}` compiles, and exceeds the lexer's limits only
    later.
    """
    random = np.random.default_rng(0)
    deadline = time.thread_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_stopped() or time.thread_time() > deadline:
            break
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
        matcher.consume_token(int(random.choice(allowed)))
    return short_error(matcher.get_error()) if matcher.is_error() else ""


def _consume_prefill(matcher: LLMatcher, constraint: Constraint, vocabulary: Vocabulary) -> None:
    """Advance the matcher over the prefill.

    A prefill that does not begin the output, such as a code fence, is taken as a lead-in to it.
    """
    prefill = constraint.prefill
    is_json = isinstance(constraint.output, JsonObject | JsonSchema)
    bracket = _BRACKET_ON_NEW_LINE.search(prefill) if is_json else None
    tokens = vocabulary.native.greedy_tokenize(prefill[bracket.start(1) :] if bracket else prefill)
    if matcher.validate_tokens(tokens) == len(tokens):
        matcher.consume_tokens(tokens)
    elif bracket and not prefill[: bracket.start(1)].strip() and not matcher.is_error():
        raise constraint.refusal("the message to be continued begins JSON that cannot fit it")


def _is_stale(task: asyncio.Task[Grammar | RequestError]) -> bool:
    """Whether a cached task must be redone: it was cancelled, timed out, or its grammar failed."""
    if not task.done():
        return task.cancelling() > 0
    if task.cancelled() or task.exception():
        return True
    result = task.result()
    return result.has_failed if isinstance(result, Grammar) else result.code == "grammar_timeout"
