"""The ranks that live in one device's process: admits them, relays for them, and dismisses them."""

import asyncio
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from aioinfer.actors import protocol as ranks
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.shared import protocol
from aioinfer.actors.shared.shared_rank import SharedDevice, SharedRank
from aioinfer.actors.tasks import Tasks
from aioinfer.actors.threads import in_daemon

_PEER_WAIT = 2.0  # seconds for a dismissed rank to notice that its peers have left


@dataclass
class _Tenant:
    rank: SharedRank
    fds: dict[int, int]
    """From each descriptor's number in rank 0's messages to this process's own copy."""


class Tenants:
    def __init__(
        self,
        send: Callable[[protocol.FromDevice], None],
        take_fds: Callable[[list[int]], list[int]],
    ) -> None:
        """`take_fds` returns this process's copies of the descriptors that an `Admit` names."""
        self._device = SharedDevice()
        self._send = send
        self._take_fds = take_fds
        self._tenants: dict[int, _Tenant] = {}
        self._dismissals = Tasks(lambda error: send(protocol.Broken(f"has failed ({error})")))

    def on_message(self, message: protocol.ToDevice) -> None:
        match message:
            case protocol.ToTenant():
                self._deliver(message.tenant, message.message)
            case protocol.Admit():
                fds = dict(zip(message.fds, self._take_fds(message.fds), strict=True))
                rank = SharedRank(self._device, partial(self._report, message.tenant))
                self._tenants[message.tenant] = _Tenant(rank, fds)
            case protocol.Dismiss():
                tenant = self._tenants.pop(message.tenant)
                tenant.rank.stop()
                self._dismissals.spawn(self._release(message.tenant, tenant))
            case ranks.Ping():
                self._send(message)

    def stop(self) -> None:
        """Stop every rank, because the process is about to exit."""
        self._dismissals.cancel()
        for tenant in self._tenants.values():
            tenant.rank.stop()

    def _deliver(self, id: int, message: ranks.ToRank) -> None:
        tenant = self._tenants[id]
        match message:
            case ranks.Ping():
                self._report(id, tenant.rank.heartbeat())
            case ranks.Open(host_memory_fd=int(fd)):
                tenant.rank.send(replace(message, host_memory_fd=tenant.fds[fd]))
            case ranks.Connect():
                tenant.rank.send(replace(message, store_fd=tenant.fds[message.store_fd]))
            case ranks.Load():
                tenant.rank.send(replace(message, arena_fd=tenant.fds[message.arena_fd]))
            case _:
                tenant.rank.send(message)

    def _report(self, id: int, report: ranks.Report) -> None:
        self._send(protocol.FromTenant(id, report))

    async def _release(self, id: int, tenant: _Tenant) -> None:
        rank = tenant.rank
        releasing = in_daemon(rank.release)
        was_waiting = False
        while not (await asyncio.wait([releasing], timeout=_PEER_WAIT))[0]:
            if was_waiting and rank.waits_for_peers:
                # Nothing ends a wait for a peer that died before it had connected. The thread is
                # left behind, and does not use the device again.
                rank.give_up_turns()
                self._send(protocol.Left(id))
                return
            was_waiting = rank.waits_for_peers
            if rank.is_stuck and not was_waiting:
                self._send(protocol.Broken("held a stuck rank that could not be stopped"))
                return
        releasing.result()
        for fd in tenant.fds.values():
            os.close(fd)
        self._send(protocol.Left(id))


async def serve_device(connected: socket.socket, fd_socket: socket.socket) -> None:
    """The life of every device's process but rank 0. Return when rank 0 hangs up."""
    hung_up = asyncio.Event()
    tenants = Tenants(
        lambda message: channel.send(frame(message)),
        lambda fds: socket.recv_fds(fd_socket, 1, len(fds), socket.MSG_CMSG_CLOEXEC)[1],
    )
    channel: Channel[protocol.ToDevice] = Channel(
        protocol.ToDevice, tenants.on_message, lambda _: hung_up.set()
    )
    await channel.open(connected)
    await hung_up.wait()
