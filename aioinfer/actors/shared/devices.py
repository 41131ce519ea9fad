"""Rank 0's hold on the devices that models share: one process for each, and its tenants."""

import asyncio
import itertools
import logging
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context, copy_context

from aioinfer.actors import protocol as ranks
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.process import FD_SOCKET_VARIABLE, WorkerProcess
from aioinfer.actors.shared import protocol
from aioinfer.actors.shared.tenants import Tenants
from aioinfer.actors.transport import NcclLog, rank_environment
from aioinfer.actors.watchdog import Watchdog
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, FaultError, UnavailableError

log = logging.getLogger(__name__)

_DEATH_WAIT = 0.5  # seconds from a closed connection until the process can say how it ended
_RELEASE_WAIT = 20  # seconds for a killed process to give its GPU's memory back


class Tenant:
    """A rank in a device's process, as its leader holds it."""

    def __init__(
        self,
        id: int,
        link: "_Link",
        on_report: Callable[[ranks.Report], None],
        on_exit: Callable[[str], None],
    ) -> None:
        self.pid = link.pid
        self.log = link.log
        self.left: asyncio.Future[None] = asyncio.Future()
        """Is set once the rank's memory is free."""
        self.is_loaded = False
        self._id = id
        self._link = link
        self._on_report = on_report
        self._on_exit = on_exit
        self._context = copy_context()  # names the model in the log
        self._is_dismissed = False

    def send(self, message: ranks.ToRank) -> None:
        if not self._is_dismissed:
            self._link.send(protocol.ToTenant(self._id, message))

    def dismiss(self) -> None:
        """End the rank. Its leader hears no more of it."""
        if not self._is_dismissed:
            self._is_dismissed = True
            self._link.send(protocol.Dismiss(self._id))

    def on_report(self, report: ranks.Report) -> None:
        self.is_loaded |= isinstance(report, ranks.Loaded)
        if not self._is_dismissed:
            self._context.run(self._on_report, report)

    def on_exit(self, ending: str) -> None:
        if not self._is_dismissed:
            self._is_dismissed = True
            self._context.run(self._on_exit, ending)


class _Link(ABC):
    """The stream to one device."""

    pid: int

    def __init__(self) -> None:
        self.log = NcclLog()
        self.tenants: dict[int, Tenant] = {}
        self.is_lost = False

    @abstractmethod
    def send(self, message: protocol.ToDevice) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _on_broken(self, reason: str) -> None: ...

    def _on_message(self, message: protocol.FromDevice) -> None:
        match message:
            case protocol.FromTenant() if tenant := self.tenants.get(message.tenant):
                tenant.on_report(message.report)
            case protocol.Left() if tenant := self.tenants.pop(message.tenant, None):
                tenant.left.set_result(None)
            case protocol.Broken():
                self._on_broken(message.reason)

    def _forget_tenants(self) -> None:
        while self.tenants:
            self.tenants.popitem()[1].left.set_result(None)


class _OwnDevice(_Link):
    """Rank 0's own device, which gets the same messages in process."""

    def __init__(self, device: int, on_fault: Callable[[AioinferError], None]) -> None:
        super().__init__()
        self.pid = os.getpid()
        self._device = device
        self._on_fault = on_fault
        self._ranks = Tenants(self._on_message, lambda fds: [*map(os.dup, fds)])
        os.environ.update(rank_environment(os.environ, self.log))

    def send(self, message: protocol.ToDevice) -> None:
        if not self.is_lost:
            self._ranks.on_message(message)

    async def close(self) -> None:
        self.is_lost = True
        self._ranks.stop()
        self._forget_tenants()

    def _on_broken(self, reason: str) -> None:
        self._on_fault(FaultError(f"Rank 0, the process of device {self._device}, {reason}."))


class _DeviceProcess(_Link):
    def __init__(
        self, device: int, config: Config, environment: Mapping[str, str], cpus: set[int]
    ) -> None:
        super().__init__()
        self._device = device
        self._fd_socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._fd_socket.setblocking(False)
        environment = {**environment, **rank_environment(environment, self.log)}
        with theirs:
            environment[FD_SOCKET_VARIABLE] = str(theirs.fileno())
            fds = [theirs.fileno(), self.log.fd]
            self._process = WorkerProcess(device, config, fds, environment, cpus, "device")
        self.pid = self._process.pid
        self._ending: asyncio.Future[str] = asyncio.Future()
        self._channel: Channel[protocol.FromDevice] = Channel(
            protocol.FromDevice, self._on_message, self._end
        )
        self._unsent: list[bytes] | None = []
        """The frames that wait for the channel to open."""
        self._watchdog = Watchdog(1, config, self._is_serving)
        self._life = asyncio.create_task(self._live(), context=Context())

    def send(self, message: protocol.ToDevice) -> None:
        if isinstance(message, protocol.Admit):
            with suppress(ConnectionError):  # the channel reports the process's death
                socket.send_fds(self._fd_socket, [b"."], message.fds)
        if self._unsent is None:
            self._channel.send(frame(message))
        else:
            self._unsent.append(frame(message))

    async def close(self) -> None:
        self._life.cancel()
        self._process.kill()
        self._forget_tenants()
        await self._process.end(within=2)

    async def _live(self) -> None:
        """Watch the process until it is lost, and then tell its tenants' leaders."""
        await self._channel.open(self._process.socket)
        self._channel.send(b"".join(self._unsent or ()))
        self._unsent = None
        watching = asyncio.create_task(self._watch())
        try:
            reason = await self._ending
        finally:
            watching.cancel()
        ending = await self._process.end(within=_DEATH_WAIT) or reason
        log.error("The process of device %d (pid %d) %s.", self._device, self.pid, ending)
        loss = f"lost its process, which {ending},"
        self._process.kill()
        self._channel.close()
        for tenant in [*self.tenants.values()]:
            tenant.on_exit(loss)
        await self._process.end(within=_RELEASE_WAIT)
        self.is_lost = True
        for tenant in [*self.tenants.values()]:  # also those that were admitted meanwhile
            tenant.on_exit(loss)
        self._forget_tenants()
        self._fd_socket.close()

    async def _watch(self) -> None:
        stall = await self._watchdog.until_stalled(lambda: self.send(ranks.Ping()))
        self._end(f"did not answer for {stall.seconds:.0f} s")

    def _is_serving(self) -> bool:
        return bool(self.tenants) and all(each.is_loaded for each in self.tenants.values())

    def _on_message(self, message: protocol.FromDevice) -> None:
        self._watchdog.hear()
        super()._on_message(message)

    def _on_broken(self, reason: str) -> None:
        self._end(reason)

    def _end(self, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(reason)


class SharedDevices:
    """Starts a device's process when a rank first needs it, and again if it has been lost."""

    def __init__(self, config: Config, on_fault: Callable[[AioinferError], None]) -> None:
        """`on_fault` is told if rank 0's own device is lost, which ends the server."""
        self._config = config
        self._on_fault = on_fault
        self._environment = dict(os.environ)
        self._cpus = os.sched_getaffinity(0)
        self._links: dict[int, _Link] = {}
        self._ids = itertools.count(1)
        self._is_closed = False

    def admit(
        self,
        device: int,
        fds: list[int],
        on_report: Callable[[ranks.Report], None],
        on_exit: Callable[[str], None],
    ) -> Tenant:
        """Start a rank that may use the descriptors `fds`."""
        if self._is_closed:  # nothing would ever report that the rank has left
            raise UnavailableError("The server is shutting down.")
        link = self._link_to(device)
        id = next(self._ids)
        tenant = link.tenants[id] = Tenant(id, link, on_report, on_exit)
        link.send(protocol.Admit(id, fds))
        return tenant

    def open(self, devices: Iterable[int]) -> None:
        """Start these devices' processes, so that no model has to wait for their imports."""
        for device in sorted(devices):
            self._link_to(device)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(link.close() for link in self._links.values()))

    def _link_to(self, device: int) -> _Link:
        """The first device to be opened is rank 0's own, so that no process is without one."""
        link = self._links.get(device)
        if not self._links:
            link = _OwnDevice(device, self._on_fault)
        elif link is None or link.is_lost:
            link = _DeviceProcess(device, self._config, self._environment, self._cpus)
        self._links[device] = link
        return link
