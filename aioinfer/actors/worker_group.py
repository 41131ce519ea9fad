"""A replica's ranks on this host. The first of them starts the others, which are its workers."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial

from aioinfer.actors import protocol
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.process import WorkerProcess
from aioinfer.actors.rank import Rank
from aioinfer.actors.rank_group import RankGroup
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.transport import NcclLog, drop_log_settings, rank_environment
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config

log = logging.getLogger(__name__)

_RELEASE_WAIT = 20  # seconds; importing torch cannot be interrupted
_DEATH_WAIT = 0.5  # seconds from a closed connection until the process can say how it ended


class WorkerGroup(RankGroup):
    """The first rank gets the same messages as the others, in process."""

    def __init__(
        self,
        config: Config,
        on_report: Callable[[int, protocol.Report], None],
        on_exit: Callable[[int, str], None],
        guest: bool = False,
        replica: int = 0,
        host_memory_fd: int | None = None,
    ) -> None:
        """A `guest` lives in an application's process, whose exit will not clean up after it."""
        super().__init__(config, on_report, on_exit, replica, host_memory_fd)
        self._guest = guest
        self._cpus = os.sched_getaffinity(0)  # before the first rank keeps to those near its GPU
        self._variables: dict[str, str] = {}
        self._own: Rank | None = None
        self._channels: dict[int, Channel[protocol.Report]] = {}
        self._reapers: list[asyncio.Task[None]] = []
        self._interface = ""
        self._old_stores: list[int] = []
        self.workers: dict[int, WorkerProcess] = {}
        self.logs = {rank: NcclLog() for rank in self.ranks}

    @property
    def pids(self) -> dict[int, int]:
        return {rank: worker.pid for rank, worker in self.workers.items()}

    def can_replace(self, rank: int) -> bool:
        """The first rank on each host starts the others there, so it cannot be replaced."""
        return bool(rank % self._config.ranks_per_host)

    async def start(
        self, progress: Progress, interface: str, on_launch: Callable[[], None] | None = None
    ) -> None:
        config = self._config
        first = self.ranks[0]
        self._interface = interface
        self._spawn_workers()
        if config.world_size > 1:
            self._variables = rank_environment(os.environ, self.logs[first], interface)
            os.environ.update(self._variables)
        self._own = Rank(progress, partial(self._on_report, first), on_launch)
        self._own.send(
            protocol.Open(config, self.place_of(first), self._guest, self.host_memory_fd)
        )
        await self._open_workers()

    def interrupt(self) -> None:
        assert self._own is not None
        self._kill_workers()
        self._own.reopen()

    async def replace_workers(self) -> None:
        await self._reap_workers(within=_RELEASE_WAIT)  # until then they hold their GPUs' memory
        self._old_stores.append(self.store_fd)
        self.store_fd = os.memfd_create("rendezvous")
        self._spawn_workers()
        await self._open_workers()

    def forget_old_stores(self) -> None:
        while self._old_stores:
            os.close(self._old_stores.pop())

    def broadcast(self, message: protocol.ToRank) -> None:
        """The workers get the message first, because the first rank will wait for them."""
        lowest = self._lowest_receiver(message)
        if self.ranks[-1] >= lowest and self._channels:
            framed = frame(message)
            for rank, channel in self._channels.items():
                if rank >= lowest:
                    channel.send(framed)
        if self._own is None or self.ranks[0] < lowest:
            return
        if isinstance(message, protocol.Ping):
            self._on_report(self.ranks[0], self._own.heartbeat())
        else:
            self._own.send(message)

    def kill(self) -> None:
        self._kill_workers()
        if self._own is not None:
            self._own.stop()

    async def close(self) -> None:
        self.kill()
        await self._reap_workers(within=2)
        for name in self._variables:
            os.environ.pop(name, None)
        if self._guest and self._own is not None:
            try:
                releasing = in_daemon(self._own.release)
            except RuntimeError:  # an `LLM` closes at exit, when Python 3.12 starts no thread
                self._own.release_at_exit(_RELEASE_WAIT)
                return
            try:
                await asyncio.wait_for(releasing, _RELEASE_WAIT)
            except TimeoutError:
                log.warning("The device's thread is stuck, and keeps what it holds until exit.")
                return
        self.forget_old_stores()
        self._close_files()
        for each in self.logs.values():
            os.close(each.fd)

    def _spawn_workers(self) -> None:
        inherited = {name: os.environ[name] for name in os.environ.keys() - self._variables}
        drop_log_settings(inherited)
        for rank in self.ranks[1:]:
            environment = inherited | rank_environment(inherited, self.logs[rank], self._interface)
            fds = [self.arena_fd, self.store_fd, self.logs[rank].fd]
            if self.host_memory_fd is not None:
                fds.append(self.host_memory_fd)
            number = self.place_of(rank).global_rank
            self.workers[rank] = WorkerProcess(number, self._config, fds, environment, self._cpus)

    async def _open_workers(self) -> None:
        for rank, worker in self.workers.items():
            channel: Channel[protocol.Report] = Channel(
                protocol.Report,
                partial(self._on_message, rank, worker),
                partial(self._on_close, rank, worker),
            )
            self._channels[rank] = channel
            await channel.open(worker.socket)
            place = self.place_of(rank)
            channel.send(frame(protocol.Open(self._config, place, False, self.host_memory_fd)))

    def _kill_workers(self) -> None:
        """A worker has nothing to save, and an orderly exit can hang in NCCL."""
        for worker in self.workers.values():
            worker.kill()
        while self._reapers:
            self._reapers.pop().cancel()

    async def _reap_workers(self, within: float) -> None:
        await asyncio.gather(*(worker.end(within) for worker in self.workers.values()))
        for rank in self.workers.keys() - self._channels.keys():  # a start that was cut short
            self.workers[rank].socket.close()
        while self._channels:
            self._channels.popitem()[1].close()

    def _on_message(self, rank: int, worker: WorkerProcess, report: protocol.Report) -> None:
        if not worker.was_killed:
            self._on_report(rank, report)

    def _on_close(self, rank: int, worker: WorkerProcess, reason: str) -> None:
        async def reap() -> None:
            self._on_exit(rank, await worker.end(within=_DEATH_WAIT) or reason)

        if not worker.was_killed:
            self._reapers.append(asyncio.create_task(reap()))
