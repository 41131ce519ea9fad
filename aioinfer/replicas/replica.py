"""A replica as rank 0 holds it: its own in process, and each other one over a socket."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil
from msgspec.structs import replace

from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.process import WorkerProcess
from aioinfer.actors.protocol import Heartbeat
from aioinfer.actors.watchdog import Symptom
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, FaultError, by_name
from aioinfer.replicas import protocol
from aioinfer.replicas.actor import ReplicaActor
from aioinfer.replicas.core import EngineCore, Loaded

_DEATH_WAIT = 0.5  # seconds from a closed connection until the process can say how it ended


class Replica(ABC):
    def __init__(self, index: int) -> None:
        self.index = index
        self.is_ready = False
        """It takes requests. It has its engine, and every adapter."""
        self.on_result: Callable[[protocol.Result], None] = lambda _: None

    @abstractmethod
    def send(self, work: protocol.Work) -> None:
        """One that has no engine drops it."""

    @abstractmethod
    def state(self) -> protocol.ReplicaState: ...

    @property
    @abstractmethod
    def is_stalling(self) -> bool: ...


class LocalReplica(Replica):
    def __init__(self, core: EngineCore) -> None:
        super().__init__(0)
        self._core = core
        self._actor: ReplicaActor | None = None

    def start(self, loaded: Loaded) -> None:
        soon = asyncio.get_running_loop().call_soon

        def send(result: protocol.Result) -> None:
            soon(self.on_result, result)

        self._actor = ReplicaActor(loaded, send)

    def send(self, work: protocol.Work) -> None:
        if self._actor is not None:
            self._actor.on_work(work)

    def state(self) -> protocol.ReplicaState:
        return self._core.state()

    @property
    def is_stalling(self) -> bool:
        return self._core.leader.problem is not None


class RemoteReplica(Replica):
    """Its first rank starts and watches its other ranks. Each `spawn` begins a new life."""

    def __init__(
        self, index: int, config: Config, environment: Mapping[str, str], cpus: set[int]
    ) -> None:
        super().__init__(index)
        self.recovering_from: AioinferError | None = None
        self.restarts = 0
        self._config = config
        self._environment = environment
        self._cpus = cpus
        self._rank = index * config.world_size
        self._loop = asyncio.get_running_loop()
        self._process: WorkerProcess | None = None
        self._state = protocol.ReplicaState([Heartbeat()] * config.world_size)
        self._blamed: list[int] = []
        self._silence = 0.0
        self.fault: asyncio.Future[AioinferError] = self._loop.create_future()

    async def spawn(self) -> None:
        self.loaded: asyncio.Future[protocol.Ready] = self._loop.create_future()
        self.fault = self._loop.create_future()
        self._state = protocol.ReplicaState([Heartbeat()] * self._config.world_size)
        self._silence = 0
        self._pings: deque[asyncio.Future[None]] = deque()
        self._hung_up: asyncio.Future[str] = self._loop.create_future()
        self._channel: Channel[protocol.Report] = Channel(
            protocol.Report, self._on_report, self._hung_up.set_result, protocol.MAX_FRAME
        )
        self._process = WorkerProcess(
            self._rank, self._config, (), self._environment, self._cpus, "replica"
        )
        await self._channel.open(self._process.socket)
        self._channel.send(frame(protocol.Open(self._config, self.index)))

    @property
    def is_loaded(self) -> bool:
        return self._process is not None and self.loaded.done() and not self.fault.done()

    def load(self, config: Config) -> None:
        self._channel.send(frame(protocol.Load(config)))

    def send(self, work: protocol.Work) -> None:
        if self.is_loaded:
            self._channel.send(frame(work))

    def ping(self) -> asyncio.Future[None]:
        """It is done once `state` is no older than this call."""
        self._pings.append(answer := self._loop.create_future())
        self._channel.send(frame(protocol.Ping()))
        return answer

    async def watch(self) -> None:
        """Until `fault`. Time passes by intervals, so a pause of rank 0 is not held against it."""
        assert self._process is not None
        interval = self._config.watch_interval
        while not self.fault.done():
            self.ping()
            endings: list[asyncio.Future[Any]] = [self._hung_up, self.fault]
            await asyncio.wait(endings, timeout=interval, return_when=asyncio.FIRST_COMPLETED)
            self._silence += interval
            if self._hung_up.done():
                ending = await self._process.end(within=_DEATH_WAIT) or self._hung_up.result()
                self._fail(FaultError(f"Rank {self._name} {ending} while {self._phase}."), [0])
            elif self._silence > self._timeout:
                self._fail(FaultError(self._describe_silence()), [0])

    def state(self) -> protocol.ReplicaState:
        state = replace(self._state, restarts=self.restarts)
        if self.recovering_from:
            reason = str(self.recovering_from)
            return replace(state, problem=None, recovering_from=reason, blamed=self._blamed)
        if self.fault.done():
            return replace(state, problem=str(self.fault.result()), blamed=self._blamed)
        if self._silence > self._timeout / 3:
            return replace(state, problem=self._describe_silence(), blamed=[0])
        return state

    @property
    def is_stalling(self) -> bool:
        return self._silence > self._timeout / 3 or self._state.problem is not None

    def kill(self) -> None:
        """The kernel then kills its workers."""
        if self._process is not None:
            self._process.kill()
            self._channel.close()

    async def end(self, within: float) -> None:
        """Kill it, and wait for its ranks, which hold their GPUs' memory until they are gone."""
        if (process := self._process) is None:
            return
        workers = []
        for pid in self._state.worker_pids:
            with suppress(psutil.Error):
                workers.append(psutil.Process(pid))
        self.kill()
        deadline = self._loop.time() + within
        await process.end(within)
        while not all(map(_is_gone, workers)) and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self._process = None

    @property
    def _timeout(self) -> float:
        return self._config.step_timeout if self.is_ready else self._config.startup_timeout

    @property
    def _name(self) -> str:
        return f"{self._rank} (pid {self._process.pid})" if self._process else str(self._rank)

    @property
    def _phase(self) -> str:
        return self._state.heartbeats[0].phase

    def _describe_silence(self) -> str:
        return (
            f"No progress for {self._silence:.0f} s: rank {self._name} is {Symptom.SILENT} "
            f"while {self._phase}."
        )

    def _fail(self, error: AioinferError, blamed: list[int]) -> None:
        if not self.fault.done():
            self._blamed = blamed
            self.fault.set_result(error)

    def _on_report(self, report: protocol.Report) -> None:
        if self.fault.done():
            return
        self._silence = 0
        match report:
            case protocol.ReplicaState():
                self._state = report
                if not (answer := self._pings.popleft()).cancelled():
                    answer.set_result(None)
            case protocol.Ready():
                self.loaded.set_result(report)
            case protocol.Failed():
                self._state = report.state
                self._fail(by_name(report.kind)(report.message), report.state.blamed)
            case _:
                self.on_result(report)


def _is_gone(orphan: psutil.Process) -> bool:
    with suppress(ChildProcessError):
        os.waitpid(orphan.pid, os.WNOHANG)  # as a container's first process, we inherit it
    try:
        return not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
