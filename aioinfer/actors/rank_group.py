"""A replica's ranks on this host, as their leader holds them, whichever processes they live in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable

from aioinfer.actors import protocol
from aioinfer.actors.arena import create_shared_memory
from aioinfer.actors.transport import NcclLog
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.specs.messages import Masks
from aioinfer.specs.parallel import ParallelState


class RankGroup(ABC):
    def __init__(
        self,
        config: Config,
        on_report: Callable[[int, protocol.Report], None],
        on_exit: Callable[[int, str], None],
        replica: int,
        host_memory_fd: int | None,
    ) -> None:
        """`on_exit` is told how a rank ended, in words such as "was killed by SIGKILL"."""
        self._config = config
        self._on_report = on_report
        self._on_exit = on_exit
        self._replica = replica
        self.host_memory_fd = host_memory_fd
        self.ranks = config.ranks_of(config.node_rank)
        self.arena_fd = create_shared_memory()
        self.store_fd = os.memfd_create("rendezvous")  # a file that no SIGKILL can leave behind
        self.logs: dict[int, NcclLog] = {}

    @property
    @abstractmethod
    def pids(self) -> dict[int, int]:
        """The process of each worker."""

    @abstractmethod
    def can_replace(self, rank: int) -> bool:
        """Whether a restart cures a fault of this rank, which may be on any of the hosts."""

    @abstractmethod
    async def start(
        self, progress: Progress, interface: str, on_launch: Callable[[], None] | None = None
    ) -> None:
        """Start the ranks, each of which reports `Opened`. Tensors will pass over `interface`."""

    @abstractmethod
    def interrupt(self) -> None:
        """End the workers, and drop all reports and work so far."""

    @abstractmethod
    async def replace_workers(self) -> None:
        """Start new workers after `interrupt`. Every rank then reports `Opened` again."""

    def forget_old_stores(self) -> None:  # noqa: B027 - most groups keep none
        """Call this once the first rank has left its old groups, whose store uses its file."""

    @abstractmethod
    def broadcast(self, message: protocol.ToRank) -> None: ...

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def place_of(self, rank: int) -> ParallelState:
        sizes = self._config.tensor_parallel_size, self._config.pipeline_parallel_size
        return ParallelState(rank, *sizes, self._replica, self._config.decode_context_parallel_size)

    def _lowest_receiver(self, message: protocol.ToRank) -> int:
        """Only the last stage samples, and so needs masks."""
        config = self._config
        return config.world_size - config.tensor_parallel_size if isinstance(message, Masks) else 0

    def _close_files(self) -> None:
        for fd in (self.arena_fd, self.store_fd, self.host_memory_fd):
            if fd is not None:
                os.close(fd)
