"""A replica as rank 0 holds it: its own replica in process, and every other one over a stream."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

from msgspec.structs import replace

from aioinfer.actors.calls import NO_ANSWER, CallInterruptedError, Calls
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.protocol import Heartbeat, Ping
from aioinfer.actors.tasks import Tasks
from aioinfer.actors.watchdog import UNREACHABLE, Stall, Watchdog
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, FaultError, UnavailableError, by_name
from aioinfer.replicas import protocol
from aioinfer.replicas.actor import ReplicaActor
from aioinfer.replicas.commands import ReplicaCommand, ReportState
from aioinfer.replicas.core import EngineCore, Loaded
from aioinfer.replicas.in_process import InProcessReplica
from aioinfer.replicas.process import ReplicaProcess
from aioinfer.replicas.remote_host import RemoteHost, RemoteProcess
from aioinfer.replicas.settings import for_replica
from aioinfer.replicas.state import ReplicaState

T = TypeVar("T")


class Loss(Enum):
    """How much a fault has taken, which decides how the replica comes back."""

    WORKERS = auto()
    """The first rank is sound, and replaces the workers."""
    FIRST_RANK = auto()
    """A new first rank has to be started."""
    WITH_HOST = auto()
    """Like `FIRST_RANK`, but the replica only went along with its host, and uses no restart."""


class Replica(ABC):
    def __init__(self, index: int) -> None:
        self.index = index
        self.is_admitted = False
        """Whether the router may send requests here: the replica has its engine and adapters."""
        self.restarts = 0
        self.recovering_from: AioinferError | None = None
        self.on_result: Callable[[protocol.Result], None] = lambda _: None
        self.on_fault: Callable[[AioinferError, Loss], None] = lambda error, loss: None
        self._blamed: list[int] = []
        self._calls = Calls(1)

    @abstractmethod
    def send(self, work: protocol.Work) -> None:
        """Work for a replica that has no engine is dropped."""

    @property
    @abstractmethod
    def is_stalling(self) -> bool: ...

    @property
    def is_ready(self) -> bool:
        return self.is_admitted

    def tell(self, command: ReplicaCommand[Any]) -> None:
        """Have the replica run a command, and wait for no answer."""
        self.send(protocol.Call(NO_ANSWER, command))

    async def call(self, command: ReplicaCommand[T]) -> T:
        """Raise `UnavailableError` if the replica fails, or cannot finish the command."""
        if not self._has_engine:
            raise CallInterruptedError
        id, answers = self._calls.begin()
        self.send(protocol.Call(id, command))
        try:
            answer: protocol.Answer = (await answers)[0]
        except asyncio.CancelledError:
            if command.ends_with_caller:
                self.send(protocol.Cancel(id))
            raise
        if answer.error is not None:
            raise UnavailableError(answer.error)
        return command.decode_answer(answer.value)

    def state(self) -> ReplicaState:
        state = replace(self._own_state(), restarts=self.restarts)
        if self.recovering_from is None:
            return state
        blamed = state.blamed if state.problem else self._blamed
        return replace(state, recovering_from=str(self.recovering_from), blamed=blamed)

    def stop(self, error: AioinferError) -> None:
        """End all calls, because the server is ending."""
        self._calls.fail(error)

    @property
    @abstractmethod
    def _has_engine(self) -> bool: ...

    @abstractmethod
    def _own_state(self) -> ReplicaState: ...

    def _on_actor_report(self, report: protocol.ActorReport) -> None:
        match report:
            case protocol.Answer():
                self._calls.answer(report.id, 0, report)
            case protocol.Interrupted():
                self._report_fault(FaultError(report.message), report.state.blamed, Loss.WORKERS)
            case _:
                self.on_result(report)

    def _report_fault(self, error: AioinferError, blamed: list[int], loss: Loss) -> None:
        self._blamed = blamed
        self._calls.fail(CallInterruptedError())
        self.on_fault(error, loss)


class LocalReplica(Replica):
    """Rank 0's own replica. Losing its first rank is the end of the server."""

    def __init__(self, core: EngineCore) -> None:
        super().__init__(0)
        self._core = core
        self._actor: ReplicaActor | None = None

    def attach(self, loaded: Loaded) -> None:
        soon = asyncio.get_running_loop().call_soon

        def send(report: protocol.ActorReport) -> None:
            soon(self._on_actor_report, report)

        self._actor = ReplicaActor(self._core, loaded, send)

    def send(self, work: protocol.Work) -> None:
        if self._actor is not None:
            self._actor.on_work(work)

    @property
    def is_stalling(self) -> bool:
        return self._core.leader.problem is not None

    @property
    def _has_engine(self) -> bool:
        return self._actor is not None and not self._core.leader.fault.done()

    def _own_state(self) -> ReplicaState:
        return self._core.state()


class RemoteReplica(Replica):
    """A replica in other processes. Rank 0 watches its first rank, which watches the others."""

    def __init__(
        self,
        index: int,
        config: Config,
        host: RemoteHost | None = None,
        first_on_host: "RemoteReplica | None" = None,
        process: ReplicaProcess | InProcessReplica | None = None,
    ) -> None:
        """Give a `process` on host 0, else a `host`. `first_on_host` relays for this replica."""
        super().__init__(index)
        self.host = host
        self._first_on_host = first_on_host
        self._config = config
        self._process: ReplicaProcess | InProcessReplica | RemoteProcess
        if host is None:
            assert process is not None
            self._process = process
        else:
            self._process = host.processes[index]
            self._process.on_host_lost = self._on_host_lost
        self._channel: Channel[protocol.Report] | None = None
        """None while the replica has no first rank."""
        self.loaded: asyncio.Future[protocol.Ready] = asyncio.Future()
        self._pid = 0
        self._state = ReplicaState([Heartbeat()] * config.world_size)
        self._watchdog = Watchdog(1, config, lambda: self.is_admitted)
        self._tasks = Tasks(lambda error: self._lose(error, [0]))

    async def start(self, settings: asyncio.Future[Config]) -> None:
        """Start a new first rank, and have it load the checkpoint that `settings` will name."""

        def on_report(report: protocol.Report) -> None:
            if channel is self._channel:
                self._on_report(report)

        def on_close(reason: str) -> None:
            if channel is self._channel:
                self._tasks.spawn(self._explain_exit(reason))

        old_worker_pids = self._state.worker_pids
        if self.host is not None and self.host.link is None:
            self._show_phase(f"waiting for host {self.host.number}")
            await self.host.until_joined()
            old_worker_pids = []
        self._show_phase("starting")
        channel: Channel[protocol.Report] = Channel(
            protocol.Report, on_report, on_close, protocol.MAX_FRAME
        )
        self._channel = channel
        self.loaded = asyncio.Future()
        self._watchdog.reset()
        self._tasks.spawn(self._watch(channel))
        self._pid = await self._process.start(channel, old_worker_pids)
        channel.send(frame(protocol.Open(for_replica(self._config), self.index)))
        channel.send(frame(protocol.Load(await asyncio.shield(settings))))
        await asyncio.shield(self.loaded)

    def send(self, work: protocol.Work) -> None:
        if self._channel is not None and self.loaded.done():
            self._channel.send(frame(work))

    @property
    def is_ready(self) -> bool:
        """All replicas of a lost host are unready at once, before the supervisor hears of each."""
        return self.is_admitted and (self.host is None or self.host.link is not None)

    @property
    def is_stalling(self) -> bool:
        return self._silence is not None or self._state.problem is not None

    async def refresh(self) -> None:
        """Bring `state` up to date."""
        self._state = await self.call(ReportState())

    def refuse_host(self, error: AioinferError) -> None:
        """End the replica's whole host, which may join again once it has been put right."""
        (self._first_on_host or self)._lose(error, [], Loss.WITH_HOST)

    def stop(self, error: AioinferError) -> None:
        super().stop(error)
        self._disconnect()

    async def close(self) -> None:
        await self._process.end(self._state.worker_pids, within=2)

    @property
    def _has_engine(self) -> bool:
        return self._channel is not None and self.loaded.done()

    @property
    def _silence(self) -> Stall | None:
        return None if self._channel is None else self._watchdog.warning()

    @property
    def _name(self) -> str:
        where = "" if self.host is None else f" on host {self.host.number}"
        return f"{self.index * self._config.world_size} (pid {self._pid}){where}"

    @property
    def _phase(self) -> str:
        return self._state.heartbeats[0].phase

    def _own_state(self) -> ReplicaState:
        if stall := self._silence:
            return replace(self._state, problem=self._describe(stall), blamed=[0])
        if self._channel is None and self.recovering_from:
            return replace(self._state, problem=None)
        return self._state

    def _show_phase(self, phase: str) -> None:
        self._state = ReplicaState([Heartbeat(phase)] * self._config.world_size)

    def _lose(self, error: AioinferError, blamed: list[int], loss: Loss = Loss.FIRST_RANK) -> None:
        """Give up the first rank, and with it the host if that is the host's first process."""
        if self._channel is None:
            return
        self._disconnect()
        self._state = replace(self._state, problem=str(error), blamed=blamed)
        if self.host is not None and self._first_on_host is None:
            self.host.dismiss(error)
        self._report_fault(error, blamed, loss)

    def _disconnect(self) -> None:
        self._channel = None
        self._tasks.cancel()
        self._process.kill()

    def _describe(self, stall: Stall) -> str:
        is_whole_host = self.host is not None and self._first_on_host is None
        return (
            f"No progress for {stall.seconds:.0f} s: rank {self._name} is "
            f"{UNREACHABLE if is_whole_host else stall.symptom} while {self._phase}."
        )

    async def _watch(self, channel: Channel[protocol.Report]) -> None:
        stall = await self._watchdog.until_stalled(lambda: channel.send(frame(Ping())))
        first = self._first_on_host
        silent = first if first is not None and first._silence else self
        silent._lose(FaultError(silent._describe(stall)), [0])

    async def _explain_exit(self, reason: str) -> None:
        ending = await self._process.ending() or reason
        self._lose(FaultError(f"Rank {self._name} {ending} while {self._phase}."), [0])

    def _on_host_lost(self, error: AioinferError) -> None:
        loss = Loss.WITH_HOST if self._first_on_host else Loss.FIRST_RANK
        if self._channel is not None:
            self._lose(error, [0], loss)
        elif not self._pid and self.recovering_from is None:
            self._report_fault(error, [0], loss)  # the host went before the first start had begun

    def _on_report(self, report: protocol.Report) -> None:
        self._watchdog.hear()
        match report:
            case ReplicaState():
                self._state = report
            case protocol.Ready():
                self.loaded.set_result(report)
            case protocol.Failed():
                self._state = report.state
                self._lose(by_name(report.kind)(report.message), report.state.blamed)
            case protocol.Interrupted():
                self._state = report.state
                self._on_actor_report(report)
            case _:
                self._on_actor_report(report)
