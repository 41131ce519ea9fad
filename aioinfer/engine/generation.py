"""The caller's handle on a generation request in progress."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sized
from typing import Any, Self, TypeVar

from msgspec import Struct

from aioinfer.engine.request import Delta, Request, Usage, WeightVersionSpan
from aioinfer.errors import AioinferError, UnavailableError

T = TypeVar("T")

DEFAULT_VERSION = "default"
"""The label of the weights that a model starts with, as in vLLM."""

_MAX_PARTS = 64  # deltas that `relay_whole` keeps for a choice before it merges them


class Summary(Struct, frozen=True, gc=False):
    """A generation's attributes for tracing. Times are `time.monotonic`'s, or 0 if not reached."""

    adapter: str | None
    n: int
    max_tokens: int
    temperature: float
    top_p: float
    arrived_at: float
    admitted_at: float
    first_token_at: float
    last_token_at: float


class Generation(ABC):
    """Iterate over it or call `relay`, inside a `with` block. Leaving the block aborts the rest.

    Tokens accumulate until they are read, so a slow reader gets fewer and larger deltas, and never
    delays the engine.
    """

    _unfinished: Sized
    """The choices whose last delta has yet to be read."""
    _unread: Sized

    def __init__(self, request: Request) -> None:
        self.request = request
        self.weight_version = DEFAULT_VERSION
        self._earlier_versions: tuple[tuple[str, list[int]], ...] = ()
        """Each with the number of tokens that every choice had when that version was replaced."""
        self._reader: tuple[Callable[[list[Delta]], Any], asyncio.Future[Any]] | None = None
        self._error: AioinferError | None = None
        self._reads_only_ends = False

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""

    @property
    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def _read(self) -> list[Delta]:
        """Return one delta for each choice that has unread output."""

    @abstractmethod
    def _abort(self) -> None: ...

    @abstractmethod
    def _num_generated(self) -> list[int]:
        """The output tokens of each choice so far, whether they have been read or not."""

    @abstractmethod
    def _finish_as_aborted(self) -> None:
        """Give every unfinished choice a last delta."""

    def abort(self) -> None:
        """End the choices where they are. A prompt's logprobs cannot be sent in part."""
        if self.request.sampling.prompt_logprobs is None or all(self._num_generated()):
            self._finish_as_aborted()
        else:
            self.fail(aborted())

    def set_weight_version(self, version: str) -> None:
        if version != self.weight_version:
            self._earlier_versions += ((self.weight_version, self._num_generated()),)
            self.weight_version = version

    def _version_spans(self, choice: int, num_tokens: int) -> list[WeightVersionSpan]:
        ends = [(version, counts[choice]) for version, counts in self._earlier_versions]
        spans = []
        start = 0
        for version, end in (*ends, (self.weight_version, num_tokens)):
            if (end := min(end, num_tokens)) > start:
                spans.append(WeightVersionSpan(version, start, end))
                start = end
        return spans

    def fail(self, error: AioinferError) -> None:
        if self._unfinished:
            self._error = error
            self._abort()
            self._wake()

    async def relay(self, take: Callable[[list[Delta]], Awaitable[None] | None]) -> None:
        """Call `take` with the deltas as they come, which costs half as much as waking a task.

        If `take` returns an awaitable, tokens accumulate until that is done.
        """
        while (pause := await self._read_until(take)) is not None:
            await pause

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return one delta for each choice, in order."""
        finished: list[Delta] = []
        await self.relay_whole(finished.append)
        return sorted(finished, key=lambda delta: delta.index)

    async def relay_whole(
        self, take: Callable[[Delta], None], skips_progress: bool = False
    ) -> None:
        """Call `take` with each choice's whole output, as soon as that choice has ended.

        With `skips_progress`, tokens are read only then, unless their text can end the choice. That
        saves the loop all work for each token, and `usage` then leaves out unfinished choices.
        """
        self._reads_only_ends = skips_progress and not (self.request.stop or self.request.parser)
        parts: list[list[Delta]] = [[] for _ in range(self.request.choices)]

        def keep(deltas: list[Delta]) -> None:
            for delta in deltas:
                kept = parts[delta.index]
                kept.append(delta)
                if delta.finish_reason:
                    parts[delta.index] = []
                    take(Delta.join(kept) if len(kept) > 1 else delta)
                # The limit varies, so that the choices are not all merged in the same step.
                elif len(kept) > _MAX_PARTS + delta.index % _MAX_PARTS:
                    kept[:] = [Delta.join(kept)]

        await self.relay(keep)

    def __enter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        if (deltas := await self._read_until(lambda deltas: deltas)) is None:
            raise StopAsyncIteration
        return deltas

    async def _read_until(self, take: Callable[[list[Delta]], T | None]) -> T | None:
        """Pass deltas to `take` until it returns a value, and return that, or None at the end."""
        if not (self._unfinished or self._error):
            return None
        outcome: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self._reader = take, outcome
        self._wake()
        try:
            return await outcome
        finally:
            self._reader = None
            del outcome  # the future's error refers to this frame, which would make a cycle

    def _wake(self) -> None:
        if self._reader is None:
            return
        take, outcome = self._reader
        if outcome.done():
            return
        if self._error:
            outcome.set_exception(self._error)
        elif self._unread:
            try:
                deltas = self._read()
                if (meter := self.request.meter) is not None:
                    meter.on_deltas(deltas)
                taken = take(deltas)
            except Exception as error:
                outcome.set_exception(error)
                del outcome  # the error refers to this frame, which would make a cycle
            else:
                if taken is not None or not self._unfinished:
                    outcome.set_result(taken)


def aborted() -> UnavailableError:
    """The error of a request that is aborted before it has anything to return."""
    return UnavailableError("The request was aborted, by /abort_requests or by a pause.")
