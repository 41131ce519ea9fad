"""The process of a replica's first rank, as its parent on the same host holds it."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

import psutil

from aioinfer.actors.channel import frame
from aioinfer.actors.process import WorkerProcess
from aioinfer.config.server import Config
from aioinfer.replicas.protocol import HostMemory
from aioinfer.replicas.settings import for_replica

_DEATH_WAIT = 0.5  # seconds from a closed connection until the process can say how it ended
_RELEASE_WAIT = 20  # seconds for a killed replica's processes to be gone


class ReplicaProcess:
    """Each `start` replaces the process. Make this before the parent's own rank has started,
    because that rank changes the environment and the CPU affinity."""

    def __init__(self, config: Config, index: int, host_memory_fd: int) -> None:
        self._host_memory_fd = host_memory_fd
        self._config = for_replica(config)
        self._rank = index * config.world_size
        self._environment = dict(os.environ)
        self._cpus = os.sched_getaffinity(0)
        self._process: WorkerProcess | None = None
        self._transport: asyncio.Transport | None = None

    async def start(self, connection: asyncio.Protocol, old_worker_pids: Sequence[int]) -> int:
        """Start a process that talks to `connection`, and return its pid."""
        await self.end(old_worker_pids, within=_RELEASE_WAIT)
        process = WorkerProcess(
            self._rank,
            self._config,
            [self._host_memory_fd],
            self._environment,
            self._cpus,
            "replica",
        )
        self._process = process
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.connect_accepted_socket(lambda: connection, process.socket)
        self._transport.write(frame(HostMemory(self._host_memory_fd)))
        return process.pid

    async def ending(self) -> str | None:
        """After the connection has closed, say how the process ended."""
        return None if self._process is None else await self._process.end(within=_DEATH_WAIT)

    def kill(self) -> None:
        """The kernel then kills the replica's workers."""
        if self._process is not None:
            self._process.kill()
        if self._transport is not None:
            self._transport.abort()
            self._transport = None

    async def end(self, worker_pids: Sequence[int], within: float) -> None:
        """Kill the replica, and wait until its ranks are gone and their GPUs' memory is free."""
        if self._process is None:
            return
        workers = []
        for pid in worker_pids:
            with suppress(psutil.Error):
                workers.append(psutil.Process(pid))
        self.kill()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + within
        await self._process.end(within)
        while not all(map(_is_gone, workers)) and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self._process = None


def _is_gone(orphan: psutil.Process) -> bool:
    with suppress(ChildProcessError):
        os.waitpid(orphan.pid, os.WNOHANG)  # a container's first process inherits every orphan
    try:
        return not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
