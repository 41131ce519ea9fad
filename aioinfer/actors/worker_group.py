"""The ranks of one host, as its first rank sees them: starts them, talks to them, and ends them."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial

from aioinfer.actors import protocol
from aioinfer.actors.arena import create_shared_memory
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.process import WorkerProcess
from aioinfer.actors.rank import Rank
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.transport import NcclLog, rank_environment
from aioinfer.config import Config
from aioinfer.messages import Masks
from aioinfer.parallel import ParallelState
from aioinfer.progress import Progress

log = logging.getLogger(__name__)

_RELEASE_WAIT = 20  # seconds; importing torch cannot be interrupted
_DEATH_WAIT = 0.5  # seconds from a closed connection until the process can say how it ended


class WorkerGroup:
    """The first rank gets the same messages as the others, in process."""

    def __init__(
        self,
        config: Config,
        on_report: Callable[[int, protocol.Report], None],
        on_exit: Callable[[int, str], None],
        guest: bool = False,
    ) -> None:
        """`on_exit` is told how a rank ended, in words that follow its name.

        A `guest` lives in an application's process, whose exit will not clean up after it.
        """
        self._guest = guest
        self._variables: dict[str, str] = {}
        self._config = config
        self._on_report = on_report
        self._on_exit = on_exit
        self._own: Rank | None = None
        self._channels: dict[int, Channel[protocol.Report]] = {}
        self._reapers: list[asyncio.Task[None]] = []
        self._killed = False
        self.ranks = config.ranks_of(config.node_rank)
        self.workers: dict[int, WorkerProcess] = {}
        self.arena_fd = create_shared_memory()
        self.store_fd = os.memfd_create("rendezvous")  # a file that no SIGKILL can leave behind
        self.logs = {rank: NcclLog() for rank in self.ranks}

    async def start(
        self, progress: Progress, interface: str, on_launch: Callable[[], None] | None = None
    ) -> None:
        """Each rank then opens its device, and reports that. Tensors will pass `interface`."""
        config, (first, *others) = self._config, self.ranks
        for rank in others:
            environment = os.environ | rank_environment(os.environ, self.logs[rank], interface)
            fds = (self.arena_fd, self.store_fd, self.logs[rank].fd)
            self.workers[rank] = WorkerProcess(rank, config, fds, environment)
        if config.world_size > 1:
            self._variables = rank_environment(os.environ, self.logs[first], interface)
            os.environ.update(self._variables)
        self._own = Rank(progress, partial(self._on_report, first), on_launch)
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self._own.send(protocol.Open(config, ParallelState(first, *sizes), self._guest))
        for rank, worker in self.workers.items():
            channel: Channel[protocol.Report] = Channel(
                protocol.Report, partial(self._on_report, rank), partial(self._on_close, rank)
            )
            self._channels[rank] = channel
            await channel.open(worker.socket)
            channel.send(frame(protocol.Open(config, ParallelState(rank, *sizes))))

    def broadcast(self, command: protocol.Command) -> None:
        """The first rank comes last: it is about to wait for the others."""
        config = self._config
        samplers = config.world_size - config.tensor_parallel_size
        lowest = samplers if isinstance(command, Masks) else 0
        if self.ranks[-1] >= lowest and self._channels:
            framed = frame(command)
            for rank, channel in self._channels.items():
                if rank >= lowest:
                    channel.send(framed)
        if self._own is None or self.ranks[0] < lowest:
            return
        if isinstance(command, protocol.Ping):
            self._on_report(self.ranks[0], self._own.heartbeat())
        else:
            self._own.send(command)

    def kill(self) -> None:
        """A worker has nothing to save, and its own way out can hang in NCCL."""
        self._killed = True
        for worker in self.workers.values():
            worker.kill()
        if self._own is not None:
            self._own.stop()

    async def close(self) -> None:
        self.kill()
        for reaper in self._reapers:
            reaper.cancel()
        await asyncio.gather(*(worker.end(within=2) for worker in self.workers.values()))
        for channel in self._channels.values():
            channel.close()
        for rank in self.workers.keys() - self._channels.keys():  # a start that was cut short
            self.workers[rank].socket.close()
        for name in self._variables:
            os.environ.pop(name, None)
        if self._guest and self._own is not None:
            try:
                await asyncio.wait_for(in_daemon(self._own.release), _RELEASE_WAIT)
            except TimeoutError:
                log.warning("The device's thread is stuck, and keeps what it holds until exit.")
                return
        for fd in (self.arena_fd, self.store_fd, *(each.fd for each in self.logs.values())):
            os.close(fd)

    def _on_close(self, rank: int, reason: str) -> None:
        async def reap() -> None:
            self._on_exit(rank, await self.workers[rank].end(within=_DEATH_WAIT) or reason)

        if not self._killed:
            self._reapers.append(asyncio.create_task(reap()))
