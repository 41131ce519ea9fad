"""The ranks of one host, as rank 0 sees them: starts them, talks to them, and ends them."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from aioinfer.actors import protocol
from aioinfer.actors.arena import create_shared_memory
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.process import WorkerProcess
from aioinfer.actors.rank import Rank
from aioinfer.actors.transport import NcclLog, rank_environment
from aioinfer.config import Config
from aioinfer.progress import Progress


class Group:
    """Rank 0 gets the same messages as the others, in process."""

    def __init__(
        self,
        config: Config,
        on_report: Callable[[int, protocol.Report], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self._config = config
        self._on_report = on_report
        self._on_loss = on_loss
        self._own: Rank | None = None
        self._channels: list[Channel[protocol.Report]] = []
        self.workers: dict[int, WorkerProcess] = {}
        self.arena_fd = create_shared_memory()
        self.store_fd = os.memfd_create("rendezvous")  # a file that no SIGKILL can leave behind
        self.logs = [NcclLog() for _ in range(config.world_size)]

    async def start(self, progress: Progress, on_launch: Callable[[], None]) -> None:
        for rank, log in enumerate(self.logs[1:], 1):
            environment = os.environ | rank_environment(os.environ, log)
            fds = (self.arena_fd, self.store_fd, log.fd)
            self.workers[rank] = WorkerProcess(rank, self._config, fds, environment)
        if self.workers:
            os.environ.update(rank_environment(os.environ, self.logs[0]))
        self._own = Rank(progress, partial(self._on_report, 0), on_launch)
        for rank, worker in self.workers.items():
            channel: Channel[protocol.Report] = Channel(
                protocol.Report, partial(self._on_report, rank), partial(self._on_loss, rank)
            )
            self._channels.append(channel)
            await channel.open(worker.socket)

    def send(self, rank: int, work: protocol.Work) -> None:
        if rank > 0:
            self._channels[rank - 1].send(frame(work))
        elif self._own is not None:
            self._own.send(work)

    def broadcast(self, work: protocol.Work, first: int = 0) -> None:
        """To the ranks from `first` on. Rank 0 comes last: it is about to wait for the others."""
        self._tell_workers(work, first)
        if not first:
            self.send(0, work)

    def ping(self) -> None:
        self._tell_workers(protocol.Ping())
        if self._own is not None:
            self._on_report(0, self._own.position())

    def kill(self) -> None:
        """A worker has nothing to save, and its own way out can hang in NCCL."""
        for worker in self.workers.values():
            worker.kill()
        if self._own is not None:
            self._own.stop()

    async def close(self) -> None:
        self.kill()
        await asyncio.gather(*(worker.end(within=2) for worker in self.workers.values()))
        for channel in self._channels:
            channel.close()
        for fd in (self.arena_fd, self.store_fd, *(log.fd for log in self.logs)):
            os.close(fd)

    def _tell_workers(self, command: protocol.Command, first: int = 0) -> None:
        if channels := self._channels[max(0, first - 1) :]:
            framed = frame(command)
            for channel in channels:
                channel.send(framed)
