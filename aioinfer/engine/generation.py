"""A request under way, as its caller holds it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from msgspec import Struct

from aioinfer.engine.choice import Choice
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.request import Delta, Request, Usage
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats
from aioinfer.errors import AioinferError

T = TypeVar("T")

_MOST_PARTS = 64


class Summary(Struct, frozen=True, gc=False):
    """What a trace tells of a generation. Times are `time.monotonic`'s, and 0 if not reached."""

    adapter: str | None
    n: int
    max_tokens: int
    temperature: float
    top_p: float
    arrived_at: float
    admitted_at: float
    first_token_at: float
    last_token_at: float


class Generation:
    """Iterate or `relay`, inside a `with` block: leaving it aborts whatever still runs.

    Tokens pile up in their sequence until they are read, so a slow reader gets fewer and larger
    deltas, and holds nothing up.
    """

    def __init__(
        self,
        request: Request,
        scheduler: Scheduler,
        delivery: Delivery,
        stats: Stats,
        on_close: Callable[["Generation"], None],
    ) -> None:
        self.request = request
        self.choices: list[Choice] = []
        self._scheduler = scheduler
        self._delivery = delivery
        self._stats = stats
        self._on_close = on_close
        self._unfinished: dict[Sequence, Choice] = {}
        self._unread: dict[Sequence, None] = {}
        self._reader: tuple[Callable[[list[Delta]], Any], asyncio.Future[Any]] | None = None
        self._error: AioinferError | None = None

    def add(self, choice: Choice) -> None:
        self.choices.append(choice)
        self._unfinished[choice.sequence] = choice
        choice.sequence.on_tokens = self._on_tokens
        choice.sequence.on_failure = self.fail
        self._scheduler.add(choice.sequence)

    def _on_tokens(self, sequence: Sequence) -> None:
        if not self._unread:
            if len(sequence.tokens) <= sequence.prompt_length + 1:
                asyncio.get_running_loop().call_soon(self._wake)  # a first token is not held back
            else:
                self._delivery.add(self._wake)
        self._unread[sequence] = None

    def fail(self, error: AioinferError) -> None:
        if self._unfinished:
            self._error = error
            self._abort()
            self._wake()

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = [choice.sequence for choice in self.choices[:: self.request.n]]
        return Usage(
            prompt_tokens=sum(sequence.prompt_length for sequence in firsts),
            cached_tokens=sum(sequence.cached_tokens or 0 for sequence in firsts),
            completion_tokens=sum(choice.delivered for choice in self.choices),
            reasoning_tokens=sum(choice.thought for choice in self.choices),
        )

    @property
    def summary(self) -> Summary:
        """Choices are admitted in order, so the first is also the first to get a token."""
        request, first = self.request, self.choices[0].sequence
        return Summary(
            request.adapter,
            request.n,
            first.max_length - first.prompt_length,
            request.sampling.temperature,
            request.sampling.top_p,
            first.arrived_at,
            first.admitted_at,
            first.first_token_at,
            max(choice.sequence.last_token_at for choice in self.choices),
        )

    async def relay(self, take: Callable[[list[Delta]], Awaitable[None] | None]) -> None:
        """Call `take` with all deltas as they come, which costs half as much as waking a task.

        If it returns an awaitable, tokens pile up until that is done.
        """
        while (pause := await self._read_until(take)) is not None:
            await pause

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return one delta for each choice, in order."""
        parts: list[list[Delta]] = [[] for _ in self.choices]

        def keep(deltas: list[Delta]) -> None:
            for delta in deltas:
                own = parts[delta.index]
                own.append(delta)
                if len(own) > _MOST_PARTS + delta.index % _MOST_PARTS:  # not all in the same step
                    own[:] = [Delta.join(own)]

        await self.relay(keep)
        return [Delta.join(each) for each in parts]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abort()
        if longest := max(choice.delivered for choice in self.choices):
            self._stats.longest_replies.observe(longest)
        self._on_close(self)
        # Sequences point back here, and without the cycle nothing waits for the collector.
        self.choices, self._unfinished, self._unread = [], {}, {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        if (deltas := await self._read_until(lambda deltas: deltas)) is None:
            raise StopAsyncIteration
        return deltas

    async def _read_until(self, take: Callable[[list[Delta]], T | None]) -> T | None:
        """Return the first thing that `take` returns, or None at the end."""
        if not (self._unfinished or self._error):
            return None
        outcome: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self._reader = take, outcome
        self._wake()
        try:
            return await outcome
        finally:
            self._reader = None

    def _read(self, sequence: Sequence) -> Delta:
        delta = self._unfinished[sequence].read()
        if delta.finish_reason:
            self._finish(sequence, delta.finish_reason)
        return delta

    def _abort(self) -> None:
        for sequence in list(self._unfinished):
            self._finish(sequence, "abort")

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """The scheduler has not yet heard of a stop string, or of an abort."""
        self._scheduler.finish(sequence, reason)
        self._stats.count_end(sequence, reason, self._unfinished.pop(sequence).delivered)

    def _wake(self) -> None:
        if self._reader is None:
            return
        take, outcome = self._reader
        if outcome.done():
            return
        if self._error:
            outcome.set_exception(self._error)
        elif self._unread:
            unread, self._unread = self._unread, {}
            try:
                taken = take([*map(self._read, unread)])
            except Exception as error:
                outcome.set_exception(error)
            else:
                if taken is not None or not self._unfinished:
                    outcome.set_result(taken)
