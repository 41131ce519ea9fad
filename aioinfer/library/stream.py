"""The results of `generate` and `chat`: a stream of pieces, or the whole reply."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.engine.request import Delta, Request, Usage
from aioinfer.text.events import by_kind


@dataclass(slots=True)
class ToolCall:
    index: int
    """The call's position among its choice's calls. In a stream, a call's pieces share it."""
    name: str
    """In a stream, only a call's first piece has the name."""
    arguments: str
    """JSON text."""


@dataclass(frozen=True, slots=True)
class Choice:
    """One completion, or in a stream what has been added to it."""

    index: int
    """Numbers the first prompt's `n` choices, then the second prompt's, and so on."""
    text: str
    reasoning: str
    tool_calls: Sequence[ToolCall]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    """One for each token. This field and the next two are empty unless they were asked for."""
    top_logprobs: Sequence[dict[int, float]]
    prompt_logprobs: Sequence[float]
    """One for each token of the prompt but the first."""
    finish_reason: str | None
    """`stop`, `length` or `tool_calls`, once the choice has ended."""


@dataclass(frozen=True, slots=True)
class Reply:
    choices: Sequence[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


class Stream:
    """A request that starts when it is iterated with `async for`, or awaited.

    Leaving the loop, or cancelling the wait, aborts the request.
    """

    def __init__(self, room: WaitingRoom, prepare: Callable[[], Awaitable[Request]]) -> None:
        self._room = room
        self._prepare = prepare
        self.usage: Usage | None = None
        """The token counts, once the request has ended."""

    async def __aiter__(self) -> AsyncIterator[Choice]:
        async with self._room.generate(self._prepare) as generation:
            calls = [0] * generation.request.choices
            async for deltas in generation:
                for delta in deltas:
                    choice = _choice(delta, calls[delta.index])
                    if choice.tool_calls:
                        calls[delta.index] = choice.tool_calls[-1].index + 1
                    yield choice
            self.usage = generation.usage

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._whole().__await__()

    async def _whole(self) -> Reply:
        async with self._room.generate(self._prepare) as generation:
            choices = [_choice(delta, 0) for delta in await generation.whole()]
            self.usage = generation.usage
        return Reply(choices, self.usage)


def _choice(delta: Delta, earlier_calls: int) -> Choice:
    text, reasoning, calls = by_kind(delta.parts, earlier_calls)
    return Choice(
        index=delta.index,
        text=text,
        reasoning=reasoning,
        tool_calls=[ToolCall(call.index, call.name, call.arguments) for call in calls],
        token_ids=delta.tokens,
        logprobs=[entry.logprob for entry in delta.logprobs],
        top_logprobs=[
            dict(zip(each.top_tokens, each.top_logprobs, strict=True)) for each in delta.logprobs
        ],
        prompt_logprobs=[entry.logprob for entry in delta.prompt_logprobs],
        finish_reason="tool_calls" if delta.called else delta.finish_reason,
    )
