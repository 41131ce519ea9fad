"""Starts a server's replicas, and brings back any that fails, within `--max-restarts`.

Every fault that a restart can cure comes here, whichever replica and host it is on. A fault that
no restart cures goes to the leader of rank 0's own replica, whose `fault` is the whole server's.
"""

import asyncio
import logging
import time
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from aioinfer.actors.commands import RankCommand
from aioinfer.actors.hosts.placement import hosts_of
from aioinfer.actors.tasks import Tasks
from aioinfer.config.server import Config
from aioinfer.engine.client import EngineClient
from aioinfer.errors import (
    AioinferError,
    CheckpointChangedError,
    ConfigError,
    FaultError,
    UnavailableError,
)
from aioinfer.loader import Checkpoint
from aioinfer.loader.find import pinned
from aioinfer.replicas.commands import Recover, call_every_rank
from aioinfer.replicas.control import Control
from aioinfer.replicas.core import EngineCore, Loaded
from aioinfer.replicas.identity import check_same, check_same_copy
from aioinfer.replicas.in_process import InProcessReplica
from aioinfer.replicas.process import ReplicaProcess
from aioinfer.replicas.remote_host import RemoteHost
from aioinfer.replicas.replica import LocalReplica, Loss, RemoteReplica, Replica
from aioinfer.replicas.restarts import Restarts
from aioinfer.replicas.router import Router
from aioinfer.replicas.settings import for_replica

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFRESH_WAIT = 0.5  # seconds for a replica to report its state, before the last one is used


class Supervisor:
    def __init__(self, config: Config, core: EngineCore) -> None:
        self._config = config
        self._core = core
        self._leader = core.leader
        self._local = LocalReplica(core)
        self._remotes = self._place_remotes()
        self.replicas: list[Replica] = [self._local, *self._remotes]
        self._restarts = Restarts(config)
        self._settings: asyncio.Future[Config] = asyncio.Future()
        self._router: Router | None = None
        """None with one replica, whose engine takes the requests itself."""
        self._is_serving = False
        self.may_restart = True
        """If false, every fault is final."""
        self._tasks = {replica: Tasks(self._leader.fail) for replica in self.replicas}
        """What is starting or restarting each replica."""
        for replica in self.replicas:
            replica.on_fault = partial(self._on_fault, replica)
        self._leader.fault.add_done_callback(lambda fault: self._stop(fault.result()))

    async def open(self) -> None:
        """The other replicas open their devices while rank 0 fetches the checkpoint."""
        self._starts = [self._tasks[x].spawn(x.start(self._settings)) for x in self._remotes]
        await self._core.lifecycle.open()

    async def load(self) -> tuple[Loaded, EngineClient]:
        """Return once every replica is ready."""
        loaded = self._loaded = await self._core.load(self._config, self._on_found)
        self._local.attach(loaded)
        engine: EngineClient = loaded.engine
        if self._remotes:
            engine = self._router = await self._join_replicas(loaded)
        self.control = Control(self._config, loaded, engine, self.replicas, self._leader.fail)
        for replica in self.replicas:
            replica.is_admitted = True
        self._is_serving = True
        await self.refresh()
        return loaded, engine

    async def call_ranks(self, command: RankCommand[T]) -> list[T]:
        return await call_every_rank(self.replicas, command)

    async def refresh(self) -> None:
        """Bring the other replicas' states up to date."""
        if calls := [x.refresh() for x in self._remotes if x.is_ready and not x.is_stalling]:
            refreshing = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.wait([refreshing], timeout=_REFRESH_WAIT)

    async def close(self) -> None:
        self._stop(UnavailableError("The server is shutting down."))
        await asyncio.gather(*(replica.close() for replica in self._remotes))

    def _place_remotes(self) -> list[RemoteReplica]:
        config = self._config
        cluster = self._leader.cluster
        remotes: list[RemoteReplica] = []
        first_on: dict[int, RemoteReplica] = {}
        for index in range(1, config.data_parallel_size):
            number = hosts_of(config, index)[0]
            if number == 0:
                remotes.append(RemoteReplica(index, config, process=self._process_for(index)))
            elif first := first_on.get(number):
                remotes.append(RemoteReplica(index, config, first.host, first))
            else:
                first_on[number] = RemoteReplica(index, config, RemoteHost(config, number, cluster))
                remotes.append(first_on[number])
        cluster.readmits = bool(first_on and config.max_restarts)
        return remotes

    def _process_for(self, index: int) -> ReplicaProcess | InProcessReplica:
        memory_fd = self._leader.local.host_memory_fd
        assert memory_fd is not None
        if self._core.sharing is not None:
            return InProcessReplica(self._core.sharing, memory_fd)
        return ReplicaProcess(self._config, index, memory_fd)

    def _on_found(self, checkpoint: Checkpoint) -> None:
        if self._remotes:
            self._settings.set_result(for_replica(pinned(self._config, checkpoint)))

    async def _join_replicas(self, loaded: Loaded) -> Router:
        limits = [loaded.engine.limits]
        for replica, start in zip(self._remotes, self._starts, strict=True):
            await self._leader.unless_fault(start)
            self._check(replica)
            limits.append(replica.loaded.result().limits)
        together = replace(
            limits[0],
            max_length=min(each.max_length for each in limits),
            max_num_seqs=sum(each.max_num_seqs for each in limits),
        )
        return Router(self._config, loaded, together, self.replicas)

    def _check(self, replica: RemoteReplica) -> None:
        """Raise unless the replica would give the same replies as rank 0's own."""
        ready = replica.loaded.result()
        if ready.has_vision != (self._loaded.checkpoint.spec.vision is not None):
            error = FaultError if self._is_serving else ConfigError
            raise error(
                f"Replica {replica.index} has no room for the vision encoder, which replica 0 has. "
                "Free its GPU, or pass --language-model-only."
            )
        if replica.host is None:
            check_same(self._loaded.identity, ready.identity)
        else:
            check_same_copy(self._loaded.copy_identity, ready.identity, replica.host.number)
        if self._router is not None and ready.limits.max_length < self._router.limits.max_length:
            raise FaultError(
                f"Replica {replica.index} now has room for only {ready.limits.max_length} of "
                f"{self._router.limits.max_length} tokens. Another program may have taken its "
                "GPU's memory."
            )

    def _on_fault(self, replica: Replica, error: AioinferError, loss: Loss) -> None:
        if self._leader.fault.done():
            return
        is_on_host_0 = hosts_of(self._config, replica.index)[0] == 0
        has_changed = is_on_host_0 and isinstance(error, CheckpointChangedError)
        if has_changed or not (self._is_serving and self.may_restart):
            self._leader.fail(error)
        elif loss is not Loss.WITH_HOST and not self._restarts.take():
            self._leader.fail(FaultError(self._restarts.explain(error)))
        else:
            self._begin_restart(replica, error, loss)

    def _begin_restart(self, replica: Replica, error: AioinferError, loss: Loss) -> None:
        if loss is Loss.WORKERS:
            log.error("%s Replacing the workers.", error)
        else:
            log.error("%s Starting replica %d again.", error, replica.index)
        replica.is_admitted = False
        replica.recovering_from = error
        if loss is not Loss.WITH_HOST:
            replica.restarts += 1
        if self._router is not None:
            self._router.evacuate(replica)
        self._tasks[replica].cancel()
        self._tasks[replica].spawn(self._restart(replica, loss, time.monotonic()))

    async def _restart(self, replica: Replica, loss: Loss, began: float) -> None:
        if loss is Loss.WORKERS:
            await replica.call(Recover())
        else:
            assert isinstance(replica, RemoteReplica)
            await replica.start(self._settings)
        if isinstance(replica, RemoteReplica):
            try:
                self._check(replica)
            except AioinferError as error:
                if replica.host is None:
                    raise
                replica.refuse_host(error)  # one host that is wrong must not end the others
                return
            await replica.refresh()
        async with self.control.caught_up(replica):
            if self._router is None:
                replica.is_admitted = True
            else:
                await self._router.readmit(replica)
        replica.recovering_from = None
        which = f": replica {replica.index}" if self._remotes else ""
        log.info("Recovered in %.1f s%s", time.monotonic() - began, which)

    def _stop(self, error: AioinferError) -> None:
        self._is_serving = False
        if self._router is not None:
            self._router.fail(error)
        for replica in self.replicas:
            self._tasks[replica].cancel()
            replica.stop(error)
