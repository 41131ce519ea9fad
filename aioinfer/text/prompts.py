"""Tokenizes texts and conversations, and decodes tokens, off the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from aioinfer.base.fairness import FairExecutor
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.specs.media import Marks, Modality
from aioinfer.text.chat import Conversation
from aioinfer.text.framing import Frame, lengths_within
from aioinfer.text.rendering import render, render_around_media
from aioinfer.text.reranking import RenderPair
from aioinfer.text.tokenizer import Tokenizer

T = TypeVar("T")
S = TypeVar("S", str, list[int])

MAX_SMALL_SIZE = 32_768
"""The characters or tokens up to which an input goes to the pool for small inputs."""
_SLICE_CHARACTERS = 1 << 16
_MARGIN_TOKENS = 64
"""Cutting a text changes its tokenization for at most this many tokens."""
MAX_COUNTED_TOKENS = 1 << 19
"""The limit for a text that is only counted, unless the model's length is larger."""


@dataclass(frozen=True)
class Truncation:
    """A request's `truncate_prompt_tokens` and `truncation_side`."""

    tokens: int
    """The number of tokens to keep."""
    side: Literal["left", "right"]
    """The side that is cut off."""

    def apply(self, items: S) -> S:
        keep = self.tokens
        return items[max(0, len(items) - keep) :] if self.side == "left" else items[:keep]

    def framed(self, frame: Frame, tokens: list[int]) -> list[int]:
        """Truncate a prompt, but keep the frame's tokens that it has: a model needs its BOS."""
        present, text = frame.found_in(tokens)
        room = max(0, self.tokens - present.size)
        return present.around([Truncation(room, self.side).apply(text)])[: self.tokens]

    def inside(self, frame: Frame, texts: list[list[int]]) -> list[list[int]]:
        """Truncate one text or a pair, leaving room for the frame that will be added."""
        if (room := self.tokens - frame.size) < len(texts):
            raise RequestError(
                f"`truncate_prompt_tokens` leaves no room beside {frame.size} special tokens.",
                "truncate_prompt_tokens",
            )
        lengths = lengths_within(room, *map(len, texts)) if len(texts) == 2 else [room]
        return [Truncation(n, self.side).apply(x) for n, x in zip(lengths, texts, strict=True)]


class Prompter:
    """Renders and tokenizes prompts on threads.

    Large inputs have threads of their own, so that small ones never queue behind them.
    """

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, variables: dict[str, Any] | None = None
    ) -> None:
        self._variables = variables or {}  # --default-chat-template-kwargs
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._small_pool = FairExecutor(1, "tokenize-small")
        self._large_pool = FairExecutor(2, "tokenize-large")
        # Texts that are only counted may be longer than any prompt.
        self._counting_pool = FairExecutor(1, "tokenize-count")

    async def from_prompts(
        self, prompts: list[Any], add_special_tokens: bool, truncation: Truncation | None
    ) -> list[list[int]]:
        """Tokenize prompts that are all strings. Prompts of token ids are only truncated."""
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
        """Tokenize without special tokens. The caller still has to apply `truncation`."""

        def work() -> list[list[int]]:
            bounded = [self._bounded(text, truncation, field) for text in texts]
            encoded = self._tokenizer.encode_all(bounded, add_special_tokens=False)
            for index, text in enumerate(texts):
                # A shortened text can have too few tokens, since WordPiece drops spaces and has one
                # token for an unknown word of any length. Then tokenize the whole text.
                if (
                    truncation
                    and text is not bounded[index]
                    and len(encoded[index]) <= truncation.tokens
                ):
                    encoded[index] = self._tokenizer.encode(text, add_special_tokens=False)
            return encoded

        return await self._run(sum(map(len, texts)), work)

    async def shortened(self, text: str, truncation: Truncation, field: str) -> str:
        """Return the text of the tokens that `truncation` keeps."""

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
        """Render and tokenize a reranker's prompt. Truncation cuts only the query and document."""

        def encode(query: str, document: str) -> list[int]:
            text = render_pair(query, document)
            if truncation is None:
                text = self._bounded(text, None, field)
            else:  # the pair is cut already, but the instruction may still be of any length
                text = self._overlong_part(text, 2 * truncation.tokens, "right") or text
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

    async def encode_for_counting(
        self, source: str | Conversation, add_special_tokens: bool
    ) -> list[int]:
        """Tokenize for a route that counts tokens. The model's length is no limit."""

        def work() -> list[int]:
            text = source if isinstance(source, str) else self._render(source)
            if self._overlong_part(
                text, limit := max(MAX_COUNTED_TOKENS, self._max_length), "right"
            ):
                field = "prompt" if isinstance(source, str) else "messages"
                raise RequestError(f"No more than {limit:,} tokens are counted. Split it.", field)
            return self._tokenizer.encode(text, add_special_tokens)

        size = len(source) if isinstance(source, str) else source.size
        pool = self._small_pool if size <= MAX_SMALL_SIZE else self._counting_pool
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def to_text(self, conversation: Conversation) -> str:
        return await self._run(conversation.size, lambda: self._render(conversation))

    async def around_media(
        self, conversation: Conversation, marks: Mapping[Modality, Marks]
    ) -> tuple[list[str], list[int]]:
        """Run `render_around_media` on a thread."""
        work = partial(render_around_media, conversation, self._tokenizer, self._variables, marks)
        return await self._run(conversation.size, work)

    async def to_texts(self, prompts: list[list[int]], skip_special_tokens: bool) -> list[str]:
        decode = self._tokenizer.backend.decode_batch  # unlike `decode`, this releases the GIL
        return await self._run(sum(map(len, prompts)), lambda: decode(prompts, skip_special_tokens))

    async def to_echoes(self, prompts: list[list[int]], is_framed: bool) -> list[str]:
        """Decode prompts for `echo`. With `is_framed`, leave out the tokens the tokenizer added."""
        texts = [self._frame.found_in(each)[1] for each in prompts] if is_framed else prompts
        return await self.to_texts(texts, skip_special_tokens=False)

    def close(self) -> None:
        for pool in (self._small_pool, self._large_pool, self._counting_pool):
            pool.shutdown(wait=False)

    def _run(self, size: int, work: Callable[[], T]) -> asyncio.Future[T]:
        pool = self._small_pool if size <= MAX_SMALL_SIZE else self._large_pool
        return asyncio.get_running_loop().run_in_executor(pool, work)

    def _render(self, conversation: Conversation) -> str:
        return render(conversation, self._tokenizer, self._variables)

    def _encode(
        self, text: str, add_special_tokens: bool, truncation: Truncation | None, field: str
    ) -> list[int]:
        bounded = self._bounded(text, truncation, field)
        if truncation is None:
            return self._tokenizer.encode(bounded, add_special_tokens)
        bos = self._tokenizer.decode(self._frame.parts[0])
        # Keep the BOS that a chat template wrote.
        if text.startswith(bos) and not bounded.startswith(bos):
            bounded = bos + bounded
        return truncation.framed(self._frame, self._tokenizer.encode(bounded, add_special_tokens))

    def _plain_tokens(self, text: str, truncation: Truncation, field: str) -> list[int]:
        """Tokenize a client's text with its marks as text, or as much of it as could be kept."""
        bounded = self._bounded(self._tokenizer.quoting.quote(text), truncation, field)
        return self._tokenizer.encode(bounded, add_special_tokens=False)

    def _cut(self, text: str, tokens: list[int], truncation: Truncation) -> str:
        """Truncate `text`, whose tokens are `tokens`, and drop any half character at the cut."""
        if len(tokens) <= truncation.tokens:
            return text
        return self._tokenizer.decode(truncation.apply(tokens)).strip("\ufffd")

    @cached_property
    def _frame(self) -> Frame:
        return Frame.of(self._tokenizer, 1)

    def _bounded(self, text: str, truncation: Truncation | None, field: str) -> str:
        """Return no more of a text than can matter, since megabytes take seconds to tokenize.

        Raises ContextLengthError for a text that is plainly too long, unless it is to be truncated.
        """
        if len(text) <= MAX_SMALL_SIZE:
            return text
        if truncation and truncation.tokens <= self._max_length:
            return self._overlong_part(text, truncation.tokens, truncation.side) or text
        size = len(self._tokenizer.quoting.unquote(text))
        cannot_fit = size > (self._max_length + _MARGIN_TOKENS) * self._tokenizer.longest_token
        if cannot_fit or self._overlong_part(text, self._max_length, "right"):
            excess = f"the prompt's {size} characters make more than that"
            raise ContextLengthError(self._max_length, excess, field)
        return text

    def _overlong_part(self, text: str, tokens: int, side: Literal["left", "right"]) -> str | None:
        """Return a part of `text` that has well over `tokens` tokens, or None if there is none.

        The text is tokenized one slice at a time, and the part lacks the end named by `side`.
        """
        # an ordinary text that fits is this short, and costs nothing here
        if len(text) <= 4 * tokens:
            return None
        found = 0
        for size in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            start = len(text) - size if side == "left" else size - _SLICE_CHARACTERS
            found += (
                len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS], False))
                - _MARGIN_TOKENS
            )
            if found > tokens:
                return Truncation(size, side).apply(text)
        return None
