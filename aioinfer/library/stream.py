"""What `generate` and `chat` give: pieces as they come, or the whole reply."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from aioinfer.engine.client import EngineClient
from aioinfer.engine.request import Delta, Request, Usage
from aioinfer.text.events import by_kind


@dataclass(slots=True)
class ToolCall:
    index: int
    """Counts a choice's calls. In a stream, the pieces of one call share it."""
    name: str
    """In a stream, only a call's first piece has it."""
    arguments: str
    """JSON text."""


@dataclass(frozen=True, slots=True)
class Choice:
    """One completion, or in a stream what has been added to it."""

    index: int
    """Counts through the first prompt's `n` choices, then the second's."""
    text: str
    reasoning: str
    tool_calls: Sequence[ToolCall]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    """One for each token, if they were asked for. So are the next two."""
    top_logprobs: Sequence[dict[int, float]]
    prompt_logprobs: Sequence[float]
    """From the prompt's second token on."""
    finish_reason: str | None
    """`stop`, `length` or `tool_calls`, once it has ended."""


@dataclass(frozen=True, slots=True)
class Reply:
    choices: Sequence[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text


class Stream:
    """`async for` it, or `await` it. The request starts then, and is aborted if that is left."""

    def __init__(self, engine: EngineClient, prepare: Callable[[], Awaitable[Request]]) -> None:
        self._engine = engine
        self._prepare = prepare
        self.usage: Usage | None = None
        """Once it has ended."""

    async def __aiter__(self) -> AsyncIterator[Choice]:
        request = await self._prepare()
        calls = [0] * request.choices
        with self._engine.generate(request) as generation:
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
        with self._engine.generate(await self._prepare()) as generation:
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
        logprobs=[score.logprob for score in delta.logprobs],
        top_logprobs=[dict(zip(s.top_tokens, s.top_logprobs, strict=True)) for s in delta.logprobs],
        prompt_logprobs=[score.logprob for score in delta.prompt_logprobs],
        finish_reason="tool_calls" if delta.called else delta.finish_reason,
    )
