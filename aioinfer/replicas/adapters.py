"""Adapters that all replicas hold, or none does."""

import asyncio
from collections.abc import Sequence

from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.replicas.commands import LoadAdapter, UnloadAdapter
from aioinfer.replicas.replica import Replica


class ReplicatedAdapters:
    """Implements `AdapterHosts`. A replica that is not ready reads the adapters in `catch_up`."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._specs: dict[int, AdapterSpec] = {}

    async def read_adapter(self, id: int, adapter: AdapterSpec) -> None:
        self._specs[id] = adapter
        try:
            loads = [self._load(replica, id) for replica in self._replicas if replica.is_ready]
            if problem := next(filter(None, await asyncio.gather(*loads)), None):
                raise ConfigError(problem)
        except BaseException:
            self.drop_adapter(id)
            raise

    def drop_adapter(self, id: int) -> None:
        self._specs.pop(id, None)
        for replica in self._replicas:
            replica.tell(UnloadAdapter(id))

    async def catch_up(self, replica: Replica) -> dict[int, str]:
        """Have a restarted replica load every adapter. Return the problems by adapter id."""
        problems: dict[int, str | None] = {}
        while missing := self._specs.keys() - problems.keys():
            problems[min(missing)] = await self._load(replica, min(missing))
        return {id: problem for id, problem in problems.items() if problem}

    async def _load(self, replica: Replica, id: int) -> str | None:
        try:
            return await replica.call(LoadAdapter(id, self._specs[id]))
        except (
            UnavailableError
        ):  # the adapter was unloaded, or the replica failed and will catch up
            return None
