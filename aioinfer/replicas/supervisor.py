"""Starts the replicas of `-dp`, and starts one again when it fails, within `--max-restarts`."""

import asyncio
import logging
import os
import time
from collections.abc import Coroutine
from typing import Any

from msgspec.structs import replace

from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError, typed
from aioinfer.loader import Checkpoint
from aioinfer.loader.find import pinned
from aioinfer.replicas.core import EngineCore, Loaded
from aioinfer.replicas.identity import check_same
from aioinfer.replicas.replica import LocalReplica, RemoteReplica, Replica
from aioinfer.replicas.router import Router

log = logging.getLogger(__name__)

_RELEASE_WAIT = 20  # seconds for a killed replica's processes to be gone
_REFRESH_WAIT = 0.5  # seconds for a replica to say how it is, before its last word is used


class Supervisor:
    """Rank 0's own replica restarts as a lone one does. Any fault past curing is its leader's."""

    def __init__(self, config: Config, core: EngineCore) -> None:
        self._config = config
        self._leader = core.leader
        self._local = LocalReplica(core)
        inherited = dict(os.environ), os.sched_getaffinity(0)  # before rank 0 changes either
        self._remotes = [
            RemoteReplica(index, _for_replica(config), *inherited)
            for index in range(1, config.data_parallel_size)
        ]
        self.replicas: list[Replica] = [self._local, *self._remotes]
        self._settings: asyncio.Future[Config] = asyncio.get_running_loop().create_future()
        self._router: Router | None = None
        self._readmission: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._leader.fault.add_done_callback(lambda fault: self._stop(fault.result()))

    async def open(self) -> None:
        """They import torch and open their devices while rank 0 fetches the checkpoint."""
        for replica in self._remotes:
            await replica.spawn()
            self._spawn(self._keep_alive(replica))

    def on_found(self, checkpoint: Checkpoint) -> None:
        self._settings.set_result(_for_replica(pinned(self._config, checkpoint)))

    async def join(self, loaded: Loaded) -> Router:
        """Once rank 0's own replica has loaded, wait for the others."""
        fault, limits = self._leader.fault, [loaded.engine.limits]
        self._sees = loaded.checkpoint.spec.vision is not None
        self._identity = loaded.identity
        for replica in self._remotes:
            await _first_of(replica.loaded, fault)
            if fault.done():
                raise fault.result()
            limits.append(replica.loaded.result().limits)
            self._check(replica)
        self._max_length = min(each.max_length for each in limits)
        rows = sum(each.max_num_seqs for each in limits)
        together = replace(limits[0], max_length=self._max_length, max_num_seqs=rows)
        self._local.start(loaded)
        self._router = Router(self._config, loaded, together, self.replicas)
        self._leader.on_recovery = self._on_local_recovery
        for each in self.replicas:
            each.is_ready = True
        await self.refresh()
        return self._router

    async def refresh(self) -> None:
        """Bring each replica's state up to date."""
        pings = [each.ping() for each in self._remotes if each.is_loaded and not each.is_stalling]
        if pings:
            await asyncio.wait(pings, timeout=_REFRESH_WAIT)

    async def close(self) -> None:
        self._stop(UnavailableError("The server is shutting down."))
        await asyncio.gather(*(replica.end(within=2) for replica in self._remotes))

    def _stop(self, error: AioinferError) -> None:
        if self._router is not None:
            self._router.fail(error)
        for task in self._tasks:
            task.cancel()
        for replica in self._remotes:
            replica.kill()

    async def _keep_alive(self, replica: RemoteReplica) -> None:
        while True:
            starting = self._spawn(self._start(replica))
            await replica.watch()
            starting.cancel()
            error = replica.fault.result()
            if self._router is None or self._leader.fault.done():
                return self._leader.fail(error)
            if not self._leader.restarts.take():
                return self._leader.fail(FaultError(self._leader.restarts.explain(error)))
            log.error("%s Starting replica %d again.", error, replica.index)
            replica.recovering_from = error
            replica.restarts += 1
            self._router.evacuate(replica)
            await replica.end(within=_RELEASE_WAIT)
            await replica.spawn()

    async def _start(self, replica: RemoteReplica) -> None:
        began = time.monotonic()
        replica.load(await asyncio.shield(self._settings))
        if self._router is None:  # the first start, which `join` sees through
            return
        ready = await asyncio.shield(replica.loaded)
        self._check(replica)
        if ready.limits.max_length < self._max_length:
            raise FaultError(
                f"Replica {replica.index} now has room for only {ready.limits.max_length} of "
                f"{self._max_length} tokens. Another program may have taken its GPU's memory."
            )
        await replica.ping()
        await self._router.readmit(replica)
        replica.recovering_from = None
        log.info("Recovered in %.1f s: replica %d", time.monotonic() - began, replica.index)

    def _check(self, replica: RemoteReplica) -> None:
        if replica.loaded.result().has_vision != self._sees:
            error = ConfigError if self._router is None else FaultError
            raise error(
                f"Replica {replica.index} has no room for the vision tower, which replica 0 has. "
                "Free its GPU, or pass --language-model-only."
            )
        check_same(self._identity, replica.loaded.result().identity)

    def _on_local_recovery(self) -> None:
        assert self._router is not None
        if self._readmission is not None:
            self._readmission.cancel()
        if self._leader.recovering_from:
            self._router.evacuate(self._local)
        else:
            self._readmission = self._spawn(self._router.readmit(self._local))

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._leader.fail(typed(error))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task


def _for_replica(config: Config) -> Config:
    """Adapters, restarts and the account of the start are rank 0's business."""
    return replace(
        config,
        enable_lora=bool(config.adapter_slots),
        lora_modules=(),
        lora_state=None,
        max_restarts=0,
        log_level="warning" if config.log_level == "info" else config.log_level,
    )


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
