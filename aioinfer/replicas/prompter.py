"""Has the other replicas render and tokenize chats, which is a third of rank 0's work for them."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from aioinfer.base.fairness import CLIENT
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError
from aioinfer.replicas.commands import TokenizeChat
from aioinfer.replicas.replica import Replica
from aioinfer.text.chat import Conversation
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.tokenizer import Tokenizer

_MIN_WAIT = 1.0  # seconds
_MIN_BYTES_PER_SECOND = 200_000  # a healthy tokenizer is several times faster
_REST = 10.0  # seconds for which a replica that was slow is passed over


class RoutedPrompter(Prompter):
    """The replicas take turns, and the token ids come back, so routing still goes by the ids.

    Whenever a replica refuses a chat, fails or is slow, rank 0 does the work itself. A client
    therefore gets the same prompt and the same errors as from a single replica.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, max_length: int, remotes: Sequence[Replica]
    ) -> None:
        super().__init__(tokenizer, max_length, config.default_chat_template_kwargs)
        self._turns = deque(remotes)
        self._rests_until = dict.fromkeys(remotes, 0.0)

    async def from_conversation(
        self, conversation: Conversation, add_special_tokens: bool, truncation: Truncation | None
    ) -> list[int]:
        if replica := self._next_replica():
            with suppress(UnavailableError, RecursionError, UnicodeError):
                encoded = msgspec.json.encode(conversation)
                command = TokenizeChat(encoded, add_special_tokens, truncation, CLIENT.get())
                if (tokens := await self._call(replica, command)) is not None:
                    return tokens
        return await super().from_conversation(conversation, add_special_tokens, truncation)

    def _next_replica(self) -> Replica | None:
        self._turns.rotate()
        now = time.monotonic()
        ready = (each for each in self._turns if each.is_ready)
        return next((each for each in ready if self._rests_until[each] <= now), None)

    async def _call(self, replica: Replica, command: TokenizeChat) -> list[int] | None:
        wait = _MIN_WAIT + len(command.conversation) / _MIN_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(wait):
                return await replica.call(command)
        except TimeoutError:
            self._rests_until[replica] = time.monotonic() + _REST
            return None
