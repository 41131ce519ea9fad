"""The adapters that every rank of a replica holds, and that new ranks have to read again."""

import asyncio
from contextlib import suppress

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import DropAdapter, ReadAdapter
from aioinfer.actors.leader import Leader
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.errors import ConfigError


class RankAdapters:
    """Implements `AdapterHosts`."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._held: dict[int, ReadAdapter] = {}

    async def read_adapter(self, id: int, adapter: AdapterSpec) -> None:
        command = ReadAdapter(id, adapter)
        while True:
            while not self._leader.is_running.is_set():
                await self._leader.unless_fault(self._leader.is_running.wait())
            with suppress(CallInterruptedError):
                if problem := await self._read(command):
                    raise ConfigError(f"{adapter.file} cannot be loaded: {problem}.")
                self._held[id] = command
                return

    def drop_adapter(self, id: int) -> None:
        self._held.pop(id, None)
        self._leader.send(DropAdapter(id))

    async def read_again(self) -> dict[int, str]:
        """Have new ranks read every adapter. Return the problems, by the adapters' ids."""
        problems = {}
        for id, command in list(self._held.items()):
            if problem := await self._read(command):
                problems[id] = problem
            elif id not in self._held:  # unloaded while the ranks were reading it
                self.drop_adapter(id)
        return problems

    async def _read(self, command: ReadAdapter) -> str | None:
        """Return what kept a rank from reading the adapter. In that case, no rank keeps it."""

        def drop_unless_interrupted(call: asyncio.Task[list[str | None]]) -> None:
            if not call.cancelled() and call.exception() is None:
                self._leader.send(DropAdapter(command.id))

        call = self._leader.call(command)
        try:
            problem = next(filter(None, await asyncio.shield(call)), None)
        except asyncio.CancelledError:  # a rank that is still reading will have to drop it later
            self._leader.send(DropAdapter(command.id))
            call.add_done_callback(drop_unless_interrupted)
            raise
        if problem:
            self._leader.send(DropAdapter(command.id))
        return problem
