"""Adapters that all replicas hold, or none does."""

import asyncio
from collections.abc import Sequence

from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.errors import ConfigError
from aioinfer.replicas import protocol
from aioinfer.replicas.replica import Replica


class ReplicatedAdapters:
    """Implements `AdapterHosts`. A replica that is not ready reads them in `catch_up`."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._specs: dict[int, AdapterSpec] = {}
        self._reads: dict[tuple[Replica, int], asyncio.Future[str | None]] = {}

    async def read_adapter(self, id: int, adapter: AdapterSpec) -> None:
        self._specs[id] = adapter
        try:
            reads = [self._read(replica, id) for replica in self._replicas if replica.is_ready]
            if problem := next(filter(None, await asyncio.gather(*reads)), None):
                raise ConfigError(problem)
        except BaseException:
            self.drop_adapter(id)
            raise

    def drop_adapter(self, id: int) -> None:
        self._specs.pop(id, None)
        for replica in self._replicas:
            replica.send(protocol.DropAdapter(id))
            self.on_read(replica, protocol.AdapterRead(id, None))

    async def catch_up(self, replica: Replica) -> dict[int, str]:
        """Return the problems by id."""
        problems: dict[int, str | None] = {}
        while missing := self._specs.keys() - problems.keys():
            problems[min(missing)] = await self._read(replica, min(missing))
        return {id: problem for id, problem in problems.items() if problem}

    def on_read(self, replica: Replica, report: protocol.AdapterRead) -> None:
        if (read := self._reads.pop((replica, report.id), None)) and not read.done():
            read.set_result(report.problem)

    def on_down(self, replica: Replica) -> None:
        for id in [id for reader, id in self._reads if reader is replica]:
            self.on_read(replica, protocol.AdapterRead(id, None))

    def _read(self, replica: Replica, id: int) -> asyncio.Future[str | None]:
        read = self._reads[replica, id] = asyncio.get_running_loop().create_future()
        replica.send(protocol.ReadAdapter(id, self._specs[id]))
        return read
