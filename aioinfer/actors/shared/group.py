"""A replica's ranks as tenants of devices that other models use too."""

import asyncio
import os
import sys
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from aioinfer.actors import protocol
from aioinfer.actors.rank_group import RankGroup
from aioinfer.actors.shared.devices import SharedDevices, Tenant
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.specs.messages import Step


class SharedGroup(RankGroup):
    """Every rank is a worker, so a restart can replace the first one too."""

    def __init__(
        self,
        config: Config,
        on_report: Callable[[int, protocol.Report], None],
        on_exit: Callable[[int, str], None],
        replica: int,
        host_memory_fd: int | None,
        devices: SharedDevices,
    ) -> None:
        """`config.devices` has the device of each rank of each replica."""
        super().__init__(config, on_report, on_exit, replica, host_memory_fd)
        self._devices = devices
        self._progress = Progress()
        self._on_launch: Callable[[], None] | None = None
        self._tenants: dict[int, Tenant] = {}

    @property
    def pids(self) -> dict[int, int]:
        return {rank: tenant.pid for rank, tenant in self._tenants.items()}

    def can_replace(self, rank: int) -> bool:
        return True

    async def start(
        self, progress: Progress, interface: str, on_launch: Callable[[], None] | None = None
    ) -> None:
        self._progress = progress
        self._on_launch = on_launch
        self._admit()

    def interrupt(self) -> None:
        for tenant in self._tenants.values():
            tenant.dismiss()

    async def replace_workers(self) -> None:
        await self._until_left()
        os.close(self.store_fd)
        self.store_fd = os.memfd_create("rendezvous")
        self._admit()

    def broadcast(self, message: protocol.ToRank) -> None:
        lowest = self._lowest_receiver(message)
        for rank, tenant in reversed(self._tenants.items()):
            if rank >= lowest:
                tenant.send(message)
        if isinstance(message, Step) and self._on_launch is not None:
            asyncio.get_running_loop().call_soon(self._on_launch)  # the step's turn may be far off

    def kill(self) -> None:
        self.interrupt()
        self._progress.stop()

    async def close(self) -> None:
        self.kill()
        await self._until_left()
        self._close_files()

    def _admit(self) -> None:
        fds = [fd for fd in (self.arena_fd, self.store_fd, self.host_memory_fd) if fd is not None]
        for rank in self.ranks:
            place = self.place_of(rank)
            tenant = self._tenants[rank] = self._devices.admit(
                self._config.devices[place.global_rank],
                fds,
                partial(self._on_message, rank),
                partial(self._on_exit, rank),
            )
            self.logs[rank] = tenant.log
            tenant.send(protocol.Open(self._config, place, True, self.host_memory_fd))

    async def _until_left(self) -> None:
        """The devices hold the deadline: a process that cannot free a rank is ended."""
        if self._tenants:
            await asyncio.wait([tenant.left for tenant in self._tenants.values()])

    def _on_message(self, rank: int, report: protocol.Report) -> None:
        if rank == 0 and isinstance(report, protocol.Heartbeat):
            report = self._with_leaders_progress(report)
        self._on_report(rank, report)

    def _with_leaders_progress(self, beat: protocol.Heartbeat) -> protocol.Heartbeat:
        """The leader's own work, such as a download, counts as that of the first rank."""
        progress = self._progress
        is_leaders_phase = not (beat.busy or self._tenants[0].is_loaded)
        phase = progress.phase if is_leaders_phase else beat.phase
        return replace(beat, phase=phase, ticks=beat.ticks + progress.ticks + len(sys.modules))
