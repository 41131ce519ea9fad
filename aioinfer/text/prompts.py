"""Text and conversations to token ids, and back, off the event loop."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from aioinfer.base.fairness import FairExecutor
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.text.chat import Conversation
from aioinfer.text.framing import Frame, lengths_within
from aioinfer.text.rendering import render, render_around_images
from aioinfer.text.reranking import RenderPair
from aioinfer.text.tokenizer import Tokenizer

T = TypeVar("T")
S = TypeVar("S", str, list[int])

_SMALL = 32_768  # characters or tokens
_SLICE = 1 << 16  # characters
_MARGIN = 64  # tokens, in which a cut's effect dies out
_MAX_COUNTED = 1 << 19  # tokens, or the model's length if that is more


@dataclass(frozen=True)
class Truncation:
    tokens: int
    side: Literal["left", "right"]
    """The side that is cut off."""

    def apply(self, items: S) -> S:
        keep = self.tokens
        return items[max(0, len(items) - keep) :] if self.side == "left" else items[:keep]

    def framed(self, frame: Frame, tokens: list[int]) -> list[int]:
        """Cut a prompt, and keep as much of the frame as it has: a model needs its BOS."""
        own, text = frame.found_in(tokens)
        room = max(0, self.tokens - own.size)
        return own.around([Truncation(room, self.side).apply(text)])[: self.tokens]

    def inside(self, frame: Frame, texts: list[list[int]]) -> list[list[int]]:
        """Cut one text or a pair, so that it is short enough with the frame around it."""
        if (room := self.tokens - frame.size) < len(texts):
            raise RequestError(
                f"`truncate_prompt_tokens` leaves no room beside {frame.size} special tokens.",
                "truncate_prompt_tokens",
            )
        lengths = lengths_within(room, *map(len, texts)) if len(texts) == 2 else [room]
        return [Truncation(n, self.side).apply(x) for n, x in zip(lengths, texts, strict=True)]


class Prompter:
    """Large inputs have threads of their own, so that small ones never queue behind them."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, variables: dict[str, Any] | None = None
    ) -> None:
        self._variables = variables or {}  # the template's, unless a conversation has its own
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._small = FairExecutor(1, "tokenize-small")
        self._large = FairExecutor(2, "tokenize-large")
        self._counting = FairExecutor(1, "tokenize-count")  # which may be larger still

    async def from_prompts(
        self, prompts: list[Any], add_special_tokens: bool, truncation: Truncation | None
    ) -> list[list[int]]:
        """All strings, or all lists of token ids, to which nothing is added."""
        if not isinstance(prompts[0], str):
            return [truncation.apply(ids) for ids in prompts] if truncation else prompts
        return await self._run(
            sum(map(len, prompts)),
            lambda: [self._encode(t, add_special_tokens, truncation, "prompt") for t in prompts],
        )

    async def from_conversation(
        self, conversation: Conversation, add_special_tokens: bool, truncation: Truncation | None
    ) -> list[int]:
        def work() -> list[int]:
            text = self._render(conversation)
            return self._encode(text, add_special_tokens, truncation, "messages")

        return await self._run(conversation.size, work)

    async def unframed(
        self, texts: list[str], truncation: Truncation | None, field: str
    ) -> list[list[int]]:
        """With no special tokens, and not yet cut to size."""

        def work() -> list[list[int]]:
            bounded = [self._bounded(text, truncation, field) for text in texts]
            encoded = self._tokenizer.encode_all(bounded, add_special_tokens=False)
            for index, text in enumerate(texts):
                # WordPiece drops spaces, and has one token for an unknown word of any length.
                if (
                    truncation
                    and text is not bounded[index]
                    and len(encoded[index]) <= truncation.tokens
                ):
                    encoded[index] = self._tokenizer.encode(text, add_special_tokens=False)
            return encoded

        return await self._run(sum(map(len, texts)), work)

    async def shortened(self, text: str, truncation: Truncation, field: str) -> str:
        def work() -> str:
            return self._cut(text, self._plain_tokens(text, truncation, field), truncation)

        return await self._run(len(text), work)

    async def from_pair(
        self,
        render_pair: RenderPair,
        pair: tuple[str, str],
        frame: Frame,
        truncation: Truncation | None,
        field: str,
    ) -> list[int]:
        """The whole prompt is tokenized as one text. Truncation cuts the pair, and nothing else."""

        def encode(query: str, document: str) -> list[int]:
            text = render_pair(query, document)
            if truncation is None:
                text = self._bounded(text, None, field)
            else:  # the pair is cut already, and an instruction may be of any length
                text = self._cut_past(text, 2 * truncation.tokens, "right") or text
            _, inside = frame.found_in(self._tokenizer.encode(text, add_special_tokens=False))
            return frame.around([inside])

        def work() -> list[int]:
            if truncation is None:
                return encode(*pair)
            sides = [self._plain_tokens(text, truncation, field) for text in pair]
            room = min(truncation.tokens, sum(map(len, sides)))
            while True:
                lengths = lengths_within(room, *map(len, sides))
                cuts = [Truncation(length, truncation.side) for length in lengths]
                tokens = encode(*map(self._cut, pair, sides, cuts))
                if len(tokens) <= truncation.tokens:
                    return tokens
                room -= len(tokens) - truncation.tokens
                if room < len(pair):
                    message = "`truncate_prompt_tokens` leaves no room beside the template's text."
                    raise RequestError(message, "truncate_prompt_tokens")

        return await self._run(sum(map(len, pair)), work)

    async def count_out(self, source: str | Conversation, add_special_tokens: bool) -> list[int]:
        """Tokens that are not for the model, and so may be more than it can take."""

        def work() -> list[int]:
            text = source if isinstance(source, str) else self._render(source)
            if self._cut_past(text, most := max(_MAX_COUNTED, self._max_length), "right"):
                field = "prompt" if isinstance(source, str) else "messages"
                raise RequestError(f"No more than {most:,} tokens are counted. Split it.", field)
            return self._tokenizer.encode(text, add_special_tokens)

        size = len(source) if isinstance(source, str) else source.size
        thread = self._small if size <= _SMALL else self._counting
        return await asyncio.get_running_loop().run_in_executor(thread, work)

    async def to_text(self, conversation: Conversation) -> str:
        return await self._run(conversation.size, lambda: self._render(conversation))

    async def around_images(
        self, conversation: Conversation, placeholder: str, mark: str
    ) -> tuple[list[str], list[int]]:
        work = partial(
            render_around_images, conversation, self._tokenizer, self._variables, placeholder, mark
        )
        return await self._run(conversation.size, work)

    async def to_texts(self, prompts: list[list[int]], skip_special_tokens: bool) -> list[str]:
        decode = self._tokenizer.backend.decode_batch  # unlike `decode`, without the GIL
        return await self._run(sum(map(len, prompts)), lambda: decode(prompts, skip_special_tokens))

    async def to_echoes(self, prompts: list[list[int]], is_framed: bool) -> list[str]:
        """With `is_framed`, the tokenizer added its special tokens, which are no part of a text."""
        texts = [self._frame.found_in(each)[1] for each in prompts] if is_framed else prompts
        return await self.to_texts(texts, skip_special_tokens=False)

    def close(self) -> None:
        for thread in (self._small, self._large, self._counting):
            thread.shutdown(wait=False)

    def _run(self, size: int, work: Callable[[], T]) -> asyncio.Future[T]:
        thread = self._small if size <= _SMALL else self._large
        return asyncio.get_running_loop().run_in_executor(thread, work)

    def _render(self, conversation: Conversation) -> str:
        return render(conversation, self._tokenizer, self._variables)

    def _encode(
        self, text: str, add_special_tokens: bool, truncation: Truncation | None, field: str
    ) -> list[int]:
        bounded = self._bounded(text, truncation, field)
        if truncation is None:
            return self._tokenizer.encode(bounded, add_special_tokens)
        bos = self._tokenizer.decode(self._frame.parts[0])
        if text.startswith(bos) and not bounded.startswith(bos):  # a chat template wrote it
            bounded = bos + bounded
        return truncation.framed(self._frame, self._tokenizer.encode(bounded, add_special_tokens))

    def _plain_tokens(self, text: str, truncation: Truncation, field: str) -> list[int]:
        """The tokens of a client's text, or of as much of it as the truncation could keep."""
        bounded = self._bounded(self._tokenizer.quoting.quote(text), truncation, field)
        return self._tokenizer.encode(bounded, add_special_tokens=False)

    def _cut(self, text: str, tokens: list[int], truncation: Truncation) -> str:
        if len(tokens) <= truncation.tokens:
            return text
        return self._tokenizer.decode(truncation.apply(tokens)).strip("\ufffd")  # half a character

    @cached_property
    def _frame(self) -> Frame:
        return Frame.of(self._tokenizer, 1)

    def _bounded(self, text: str, truncation: Truncation | None, field: str) -> str:
        """Megabytes take seconds and much memory to tokenize, so take no more than can matter."""
        if len(text) <= _SMALL:
            return text
        if truncation and truncation.tokens <= self._max_length:
            return self._cut_past(text, truncation.tokens, truncation.side) or text
        size = len(self._tokenizer.quoting.unquote(text))
        is_hopeless = size > (self._max_length + _MARGIN) * self._tokenizer.longest_token
        if is_hopeless or self._cut_past(text, self._max_length, "right"):
            excess = f"the prompt's {size} characters make more than that"
            raise ContextLengthError(self._max_length, excess, field)
        return text

    def _cut_past(self, text: str, tokens: int, side: Literal["left", "right"]) -> str | None:
        """A part that has well over so many tokens, found a slice at a time. Else nothing."""
        if len(text) <= 4 * tokens:  # as any ordinary text that fits is, which then costs no more
            return None
        found = 0
        for size in range(_SLICE, len(text), _SLICE):
            start = len(text) - size if side == "left" else size - _SLICE
            found += len(self._tokenizer.encode(text[start : start + _SLICE], False)) - _MARGIN
            if found > tokens:
                return Truncation(size, side).apply(text)
        return None
