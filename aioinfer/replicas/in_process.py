"""A replica whose leader lives in rank 0's process, because its devices are shared."""

import asyncio
import os
import socket
from collections.abc import Sequence

from aioinfer.base.progress import Progress
from aioinfer.replicas.server import ReplicaServer
from aioinfer.replicas.sharing import Sharing


class InProcessReplica:
    """Stands in for `ReplicaProcess`. Each `start` replaces the replica."""

    def __init__(self, sharing: Sharing, host_memory_fd: int) -> None:
        self._sharing = sharing
        self._host_memory_fd = host_memory_fd
        self._transport: asyncio.Transport | None = None
        self._life: asyncio.Task[None] | None = None

    async def start(self, connection: asyncio.Protocol, old_worker_pids: Sequence[int]) -> int:
        await self.end(old_worker_pids, within=0)
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.connect_accepted_socket(lambda: connection, ours)
        self._life = asyncio.create_task(self._live(theirs))
        return os.getpid()

    async def ending(self) -> str | None:
        return None

    def kill(self) -> None:
        if self._transport is not None:
            self._transport.abort()
            self._transport = None

    async def end(self, worker_pids: Sequence[int], within: float) -> None:
        """Wait until the ranks' memory is free. The devices hold the deadline for that."""
        self.kill()
        if self._life is not None:
            await asyncio.wait([self._life])

    async def _live(self, connected: socket.socket) -> None:
        server = ReplicaServer(Progress(), lambda: None, sharing=self._sharing)
        server.host_memory_fd = os.dup(self._host_memory_fd)
        try:
            await server.serve(connected)
        finally:
            await server.close()
