"""What `LLM`'s calls share: one value for each prompt, outputs in order, and the first error."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager
from itertools import repeat
from operator import attrgetter
from typing import Any, Generic, TypeVar

from aioinfer.errors import RequestError

J = TypeVar("J")
T = TypeVar("T")


class PromptError(RequestError):
    """One of a call's prompts cannot be served, which ends the call."""

    index: int
    """The prompt's position in the call."""
    outputs: Sequence[Any]
    """The outputs that were finished by then, with None in the other prompts' places."""


class Batch(Generic[T]):
    """The outputs of one call, which arrive in any order."""

    def __init__(self, size: int, first_id: int) -> None:
        self.size = size
        self.outputs: list[T | None] = [None] * size
        self.num_finished = 0
        self.num_generated_tokens = 0
        self._first_id = first_id

    def request_id(self, index: int) -> str:
        return str(self._first_id + index)

    def add(self, index: int, output: T) -> None:
        self.outputs[index] = output
        self.num_finished += 1

    def for_each(self, given: Any, name: str) -> Iterable[Any]:
        """Return a value for each prompt, from one value for all or from a list of them."""
        if not isinstance(given, Sequence):
            return repeat(given, self.size)
        if len(given) != self.size:
            raise RequestError(f"`{name}` has {len(given)} items for {self.size} prompts.", name)
        return given

    async def settle(
        self,
        jobs: list[J],
        work: Callable[[list[J]], Awaitable[None]],
        index_of: Callable[[J], int] = attrgetter("index"),
    ) -> None:
        """Do `work` on all jobs at once, or if that is refused, on each half of them.

        The halves get small enough for a request's limits, or else leave one prompt to blame.
        """
        if len(jobs) == 1:
            with self.blaming(index_of(jobs[0])):
                await work(jobs)
            return
        try:
            await work(jobs)
            return
        except RequestError:
            halves = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
        await run_together(self.settle(half, work, index_of) for half in halves)

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except PromptError:
            raise
        except RequestError as error:
            blame = PromptError(f"Prompt {index}: {error}", error.param, error.code)
            blame.index = index
            blame.outputs = self.outputs
            raise blame from None


async def run_together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises its first error as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
