"""Matches answers to the calls that asked for them, for a leader's ranks and for replicas alike."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any

from aioinfer.errors import AioinferError, UnavailableError

NO_ANSWER = 0
"""The id of a call whose answers nobody waits for."""


class CallInterruptedError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("A rank was restarted before it had answered.")


@dataclass
class _Call:
    gathered: asyncio.Future[list[Any]]
    answers: dict[int, Any] = field(default_factory=dict)


class Calls:
    """The calls to a fixed number of peers that are still waiting for an answer."""

    def __init__(self, peers: int) -> None:
        self._peers = peers
        self._ids = itertools.count(NO_ANSWER + 1)
        self._open: dict[int, _Call] = {}

    def begin(self) -> tuple[int, asyncio.Future[list[Any]]]:
        """Return a new call's id, and a future for the answers in the order of the peers."""
        id = next(self._ids)
        gathered: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._open[id] = _Call(gathered)
        gathered.add_done_callback(lambda _: self._open.pop(id))
        return id, gathered

    def answer(self, id: int, peer: int, value: object) -> None:
        """An answer to a call that was cancelled or interrupted is ignored."""
        call = self._open.get(id)
        if call is not None and not call.gathered.done():
            call.answers[peer] = value
            if len(call.answers) == self._peers:
                call.gathered.set_result([call.answers[each] for each in range(self._peers)])

    def fail(self, error: AioinferError) -> None:
        for call in self._open.values():
            if not call.gathered.done():
                call.gathered.set_exception(error)
                call.gathered.exception()  # asyncio would log an error if the caller has gone
