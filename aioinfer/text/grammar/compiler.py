"""Compiles constraints into grammars, off the event loop, and remembers them."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import blake2b

import msgspec
from llguidance import LLMatcher, LLParserLimits

from aioinfer.errors import RequestError
from aioinfer.text.formats import Formats
from aioinfer.text.grammar.constraints import Constraint, JsonObject, JsonSchema
from aioinfer.text.grammar.language import translate
from aioinfer.text.grammar.masks import Grammar, Vocabulary
from aioinfer.text.grammar.refusals import brief
from aioinfer.text.grammar.schemas import MAX_PROPERTIES
from aioinfer.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 64
COMPILE_SECONDS = 10.0
"""A request waits no longer. The thread cannot be stopped: llguidance's budgets bound its work."""
MAX_CONSTRAINT_BYTES = 4 * 1024 * 1024
"""As JSON, with all descriptions."""

_SMALL = 16 * 1024
_BRACKET_ON_NEW_LINE = re.compile(r"(?m)^[ \t]*([{\[])")


class Grammars:
    """Large constraints have a thread of their own, so that small ones never queue behind them."""

    def __init__(
        self, tokenizer: Tokenizer, formats: Formats, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._formats = formats
        self._vocab_size = vocab_size
        self._eos_ids = [id for id in eos_ids if 0 <= id < vocab_size]
        self._small = ThreadPoolExecutor(4, "grammar-small")
        self._large = ThreadPoolExecutor(1, "grammar-large")
        self._vocabulary: Future[Vocabulary] | None = None
        self._cache: OrderedDict[bytes, asyncio.Task[Grammar | RequestError]] = OrderedDict()

    async def compile(self, constraint: Constraint) -> Grammar:
        if not self._eos_ids:
            raise constraint.refusal("the model has no end-of-sequence token to finish with")
        try:
            encoded = msgspec.json.encode(constraint)
        except (ValueError, OverflowError, RecursionError):
            raise constraint.refusal("it is nested too deeply, or is not valid Unicode") from None
        if len(encoded) > MAX_CONSTRAINT_BYTES:
            raise constraint.refusal(f"it is larger than {MAX_CONSTRAINT_BYTES:,} bytes")
        key = blake2b(encoded).digest()
        task = self._cache.pop(key, None)
        if task is None or _is_stale(task):
            pool = self._small if len(encoded) <= _SMALL else self._large
            task = asyncio.create_task(self._compile(constraint, pool))
        self._cache[key] = task
        if len(self._cache) > CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        # Shielded, because others may wait for it when this client has left.
        result = await asyncio.shield(task)
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.param, result.code)
        return result

    def close(self) -> None:
        for task in self._cache.values():
            task.cancel()
        self._cache.clear()
        self._small.shutdown(wait=False, cancel_futures=True)
        self._large.shutdown(wait=False, cancel_futures=True)

    async def _compile(
        self, constraint: Constraint, pool: ThreadPoolExecutor
    ) -> Grammar | RequestError:
        """A refusal is returned, to be cached without the frames and the input that it holds."""
        if self._vocabulary is None:
            self._vocabulary = self._small.submit(
                Vocabulary, self._tokenizer, self._formats, self._vocab_size, self._eos_ids
            )
        vocabulary = await asyncio.shield(asyncio.wrap_future(self._vocabulary))
        job = pool.submit(self._build, constraint, vocabulary)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(job), COMPILE_SECONDS)
        except RequestError as error:
            return RequestError(str(error), error.param)
        except TimeoutError:
            late = constraint.refusal(
                f"it was not compiled within {COMPILE_SECONDS:g} s. Simplify it, or try again"
            )
            late.code = "grammar_timeout"
            return late

    def _build(self, constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
        try:
            text = translate(constraint, self._formats, vocabulary.marker_ids)
        except RecursionError:
            raise constraint.refusal("it is nested too deeply") from None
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
        return Grammar(initial, vocabulary)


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
        return False
    if task.cancelled() or task.exception():
        return True
    result = task.result()
    return result.spent if isinstance(result, Grammar) else result.code == "grammar_timeout"
