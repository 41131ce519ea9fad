"""The adapters that every rank holds, and the reads that are under way."""

import asyncio
from collections.abc import Callable

from aioinfer.actors import protocol

RESTARTED = "a rank was restarted meanwhile"


class AdapterReads:
    def __init__(self, ranks: int, broadcast: Callable[[protocol.Command], None]) -> None:
        self._ranks = ranks
        self._broadcast = broadcast
        self._reads: dict[int, list[asyncio.Future[str | None]]] = {}
        self._held: dict[int, protocol.ReadAdapter] = {}

    async def read(self, work: protocol.ReadAdapter) -> str | None:
        """Return what kept a rank from reading it, if anything did. None then holds it."""
        loop = asyncio.get_running_loop()
        reads = self._reads[work.id] = [loop.create_future() for _ in range(self._ranks)]
        self._broadcast(work)
        problem: str | None = RESTARTED
        try:
            problem = next(filter(None, await asyncio.gather(*reads)), None)
        finally:
            if self._reads.get(work.id) is reads:
                del self._reads[work.id]
            if problem:
                self._broadcast(protocol.DropAdapter(work.id))
        return problem

    def keep(self, work: protocol.ReadAdapter) -> None:
        self._held[work.id] = work

    def drop(self, id: int) -> None:
        self._held.pop(id, None)
        self._broadcast(protocol.DropAdapter(id))

    async def read_again(self) -> dict[int, str]:
        """For new ranks. Return the problems by id."""
        problems = {}
        for id, work in list(self._held.items()):
            if problem := await self.read(work):
                problems[id] = problem
            elif id not in self._held:  # dropped meanwhile
                self.drop(id)
        return problems

    def interrupt(self) -> None:
        for read in (each for reads in self._reads.values() for each in reads):
            if not read.done():
                read.set_result(RESTARTED)

    def on_report(self, rank: int, report: protocol.AdapterRead) -> None:
        if (reads := self._reads.get(report.id)) is None:  # too late: the load was given up
            if report.id not in self._held:
                self._broadcast(protocol.DropAdapter(report.id))
        elif not reads[rank].done():
            reads[rank].set_result(report.problem)
