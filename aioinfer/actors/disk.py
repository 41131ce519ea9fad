"""Carries the work of the KV cache's disk tier to a replica's ranks."""

from typing import TypeVar

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import OpenDisk, RankCommand, RunTransfers, UseDisk
from aioinfer.actors.leader import Leader
from aioinfer.specs.disk import DiskResult, DiskScope, DiskWork
from aioinfer.specs.messages import Transfers

T = TypeVar("T")


class RankDisks:
    """Implements `DiskRanks`."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader

    async def open(self, generation: int) -> list[bytes | None]:
        return await self._call(OpenDisk(generation))

    async def transfer(self, transfers: Transfers | None) -> list[int]:
        return await self._call(RunTransfers(transfers))

    async def run(self, scope: DiskScope, work: DiskWork) -> list[DiskResult]:
        return await self._call(UseDisk(scope, work))

    async def _call(self, command: RankCommand[T]) -> list[T]:
        if not self._leader.is_running.is_set():
            raise CallInterruptedError
        return await self._leader.call(command)
