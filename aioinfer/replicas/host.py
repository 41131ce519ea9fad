"""A host that leads replicas of its own. It starts them when rank 0 asks, and relays their frames.

The host's first replica lives in this process, since a host has one process for each GPU.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from aioinfer.actors.arena import create_host_memory
from aioinfer.actors.channel import frame
from aioinfer.actors.hosts import protocol, rendezvous
from aioinfer.actors.hosts.member import Member
from aioinfer.actors.hosts.placement import hosts_of, replicas_on
from aioinfer.actors.tasks import Tasks
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError
from aioinfer.replicas.process import ReplicaProcess
from aioinfer.replicas.protocol import HostSettings
from aioinfer.replicas.remote_host import tunnelled
from aioinfer.replicas.server import ReplicaServer


class _Relay(asyncio.Protocol):
    """The connection to one replica, whose bytes are passed on unread."""

    transport: asyncio.Transport

    def __init__(self, on_data: Callable[[bytes], None], on_close: Callable[[], object]) -> None:
        self._on_data = on_data
        self._on_close = on_close

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()


class ReplicaHost(Member):
    def __init__(self, config: Config, progress: Progress) -> None:
        super().__init__(config, progress)
        self._first, *others = replicas_on(config, config.node_rank)
        memory_fd = create_host_memory()
        self._processes = {each: ReplicaProcess(config, each, memory_fd) for each in others}
        self._replica_tasks = {each: Tasks(self._fail) for each in (self._first, *others)}
        self._relays: dict[int, _Relay] = {}
        self._server = ReplicaServer(progress, self.ready.set, self._on_departure)
        self._server.host_memory_fd = memory_fd

    async def _start(self, parent: socket.socket) -> None:
        """This host is to its followers what host 0 is to the others, so it has the same flags."""
        address = rendezvous.ip_of(parent.getsockname())
        self._settings = replace(self._config, master_addr=address)
        port = 0
        if len(hosts_of(self._config, self._first)) > 1:
            self._server.listener = rendezvous.listen(self._settings, 0)
            port = self._server.listener.getsockname()[1]
            self._settings = replace(self._settings, master_port=port)
        await self._attach(parent, port)

    def _kill(self, error: AioinferError | None) -> None:
        for tasks in self._replica_tasks.values():
            tasks.cancel()
        for process in self._processes.values():
            process.kill()
        if error is not None:
            self._server.fail(error)

    async def _close(self) -> None:
        self._kill(None)
        await self._server.close()
        await asyncio.gather(*(each.end((), within=2) for each in self._processes.values()))

    def _on_message(self, message: protocol.ToHost) -> None:
        match message:
            case protocol.Tunnel() if message.replica in self._relays:
                self._relays[message.replica].transport.write(message.data)
            case protocol.Spawn():
                self._relays.pop(message.replica, None)
                self._replica_tasks[message.replica].cancel()
                self._replica_tasks[message.replica].spawn(self._spawn(message))

    async def _spawn(self, spawn: protocol.Spawn) -> None:
        replica = spawn.replica

        def on_data(data: bytes) -> None:
            if self._relays.get(replica) is relay:
                for piece in tunnelled(replica, data):
                    self._send(piece)

        def on_close() -> None:
            if self._relays.get(replica) is relay:
                del self._relays[replica]
            closed.set()

        closed = asyncio.Event()
        relay = _Relay(on_data, on_close)
        process = self._processes.get(replica)
        if process is None:
            pid = await self._start_first_replica(relay)
        else:
            pid = await process.start(relay, spawn.old_worker_pids)
        if not closed.is_set():
            self._relays[replica] = relay
            relay.transport.write(frame(HostSettings(self._settings)))
        self._send(protocol.Spawned(replica, pid))
        await closed.wait()
        self._send(protocol.Exited(replica, await process.ending() if process else None))

    async def _start_first_replica(self, relay: _Relay) -> int:
        ours, theirs = socket.socketpair()
        self._tasks.spawn(self._server.serve(theirs))
        await asyncio.get_running_loop().connect_accepted_socket(lambda: relay, ours)
        return os.getpid()

    def _on_departure(self, follower: str) -> None:
        self._send(protocol.Leaving(follower))
