"""Text and conversations to token ids, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aioinfer.errors import ContextLengthError
from aioinfer.text.chat import Conversation, render
from aioinfer.text.tokenizer import Tokenizer

T = TypeVar("T")

_SMALL = 32_768  # characters


class Prompter:
    """Large inputs have a thread of their own, so that small ones never queue behind them."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._small = ThreadPoolExecutor(1, "tokenize-small")
        self._large = ThreadPoolExecutor(1, "tokenize-large")

    async def from_texts(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return await self._run(
            sum(map(len, texts)), lambda: self._encode(texts, add_special_tokens, "prompt")
        )

    async def from_conversation(
        self, conversation: Conversation, add_special_tokens: bool
    ) -> list[int]:
        def work() -> list[int]:
            self._refuse_hopeless(conversation.size, "messages")  # templates hold the GIL
            text = render(conversation, self._tokenizer)
            return self._encode([text], add_special_tokens, "messages")[0]

        return await self._run(conversation.size, work)

    def close(self) -> None:
        for thread in (self._small, self._large):
            thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, size: int, work: Callable[[], T]) -> asyncio.Future[T]:
        thread = self._small if size <= _SMALL else self._large
        return asyncio.get_running_loop().run_in_executor(thread, work)

    def _encode(self, texts: list[str], add_special_tokens: bool, param: str) -> list[list[int]]:
        self._refuse_hopeless(max(map(len, texts)), param)
        return self._tokenizer.encode(texts, add_special_tokens)

    def _refuse_hopeless(self, characters: int, param: str) -> None:
        """Tokenizing megabytes takes seconds, and a hundred times their size in memory."""
        if characters > _SMALL and characters > self._max_length * self._tokenizer.longest_token:
            raise ContextLengthError(
                self._max_length, f"the prompt's {characters} characters make more than that", param
            )
