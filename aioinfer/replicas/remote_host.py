"""A host that leads replicas of its own, as rank 0 sees it. `ReplicaHost` is the other side."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from aioinfer.actors.hosts import protocol
from aioinfer.actors.hosts.cluster import Cluster, Link
from aioinfer.actors.hosts.placement import hosts_of, replicas_on
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, FaultError

_MAX_PIECE = 16 << 20  # bytes. A replica's frames may be larger than a link allows


class RemoteHost:
    def __init__(self, config: Config, number: int, cluster: Cluster) -> None:
        self.number = number
        self.link: Link | None = None
        """None before the host has joined, and from its loss until it joins again."""
        self.processes = {each: RemoteProcess(self, each) for each in replicas_on(config, number)}
        """Each replica's first rank. The first replica lives in the host's own process."""
        self._has_joined = asyncio.Event()
        self._unreferred: list[Link] = []
        """Followers that are waiting to be told where this host is."""
        cluster.expect(number, self._on_join)
        for follower in hosts_of(config, min(self.processes))[1:]:
            cluster.expect(follower, self._on_follower)

    async def until_joined(self) -> None:
        while self.link is None:
            await self._has_joined.wait()

    def dismiss(self, error: AioinferError) -> None:
        """End the host and its replicas. The host may join again."""
        if (link := self.link) is None:
            return
        self.link = None
        self._has_joined.clear()
        link.dismiss(error)
        for process in self.processes.values():
            process.on_host_lost(error)

    def _on_join(self, link: Link) -> None:
        self.link = link
        link.on_message = self._on_message
        link.on_lost = self.dismiss
        self._has_joined.set()
        self._refer_followers()

    def _on_follower(self, link: Link) -> None:
        self._unreferred = [each for each in self._unreferred if not each.closed.is_set()]
        self._unreferred.append(link)
        self._refer_followers()

    def _refer_followers(self) -> None:
        if self.link is not None and self.link.hello is not None:
            referral = protocol.Referral(self.link.address, self.link.hello.port)
            while self._unreferred:
                self._unreferred.pop().send(referral)

    def _on_message(self, message: protocol.FromHost) -> None:
        match message:
            case protocol.Tunnel() | protocol.Spawned() | protocol.Exited() if (
                message.replica in self.processes
            ):
                self.processes[message.replica].on_message(message)
            case _:
                self.dismiss(FaultError(f"A frame from host {self.number} is out of turn."))


class RemoteProcess:
    """Has the methods of `ReplicaProcess`, for a process that another host starts."""

    def __init__(self, host: RemoteHost, replica: int) -> None:
        self._host = host
        self._replica = replica
        self.on_host_lost: Callable[[AioinferError], None] = lambda _: None
        self._connection: asyncio.Protocol | None = None
        self._starting: tuple[asyncio.Protocol, asyncio.Future[int]] | None = None
        self._ending: str | None = None

    async def start(self, connection: asyncio.Protocol, old_worker_pids: Sequence[int]) -> int:
        assert self._host.link is not None
        pid: asyncio.Future[int] = asyncio.Future()
        self._starting = connection, pid
        self._host.link.send(protocol.Spawn(self._replica, list(old_worker_pids)))
        return await pid

    async def ending(self) -> str | None:
        return self._ending

    def kill(self) -> None:
        """Stop listening. The host kills the process at the next `start`, or as it ends itself."""
        self._connection = None
        self._starting = None

    async def end(self, worker_pids: Sequence[int], within: float) -> None:
        self.kill()

    def write(self, data: bytes) -> None:
        """This method and the next are all that a `Channel` needs of its transport."""
        if self._host.link is not None:
            for piece in tunnelled(self._replica, data):
                self._host.link.send(piece)

    def is_closing(self) -> bool:
        return self._connection is None

    def abort(self) -> None:
        if (connection := self._connection) is not None:
            self._connection = None
            connection.connection_lost(None)

    def on_message(self, message: protocol.Tunnel | protocol.Spawned | protocol.Exited) -> None:
        match message:
            case protocol.Tunnel() if self._connection is not None:
                self._connection.data_received(message.data)
            case protocol.Spawned() if self._starting is not None:
                self._connection, pid = self._starting
                self._starting = None
                self._ending = None
                self._connection.connection_made(cast(asyncio.Transport, self))
                if not pid.done():
                    pid.set_result(message.pid)
            case protocol.Exited():
                self._ending = message.ending
                self.abort()


def tunnelled(replica: int, data: bytes) -> Iterator[protocol.Tunnel]:
    for start in range(0, len(data), _MAX_PIECE):
        yield protocol.Tunnel(replica, data[start : start + _MAX_PIECE])
