"""A replica's first rank, as the leader of all its ranks: sends them work, and watches them.

`Lifecycle` starts and restarts the ranks. The supervisor decides whether they may restart.
"""

import asyncio
import logging
from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aioinfer.actors import protocol
from aioinfer.actors.arena import ArenaWriter
from aioinfer.actors.calls import NO_ANSWER, CallInterruptedError, Calls
from aioinfer.actors.commands import RankCommand
from aioinfer.actors.diagnosis import Diagnosis
from aioinfer.actors.hosts.cluster import Cluster, departure_error
from aioinfer.actors.hosts.remote_ranks import RemoteRanks
from aioinfer.actors.rank_group import RankGroup
from aioinfer.actors.shared.devices import SharedDevices
from aioinfer.actors.shared.group import SharedGroup
from aioinfer.actors.tasks import Tasks
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.watchdog import Symptom, Watchdog
from aioinfer.actors.worker_group import WorkerGroup
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, CheckpointChangedError, FaultError, UnavailableError
from aioinfer.specs.messages import Masks, Step, StepListener, StepResult

log = logging.getLogger(__name__)

T = TypeVar("T")

_PEER_DEATH_WAIT = 1.0  # seconds for a death to show, after a peer has complained of its connection


class Leader:
    """Implements `Ranks`. Every wait for the ranks is under the watchdog's deadline."""

    def __init__(
        self,
        config: Config,
        guest: bool = False,
        replica: int = 0,
        host_memory_fd: int | None = None,
        devices: SharedDevices | None = None,
    ) -> None:
        """Without shared `devices`, the first rank is in this process and starts the others."""
        self._config = config
        self.fault: asyncio.Future[AioinferError] = asyncio.Future()
        """Is set by a fault that new workers cannot cure. All ranks have been ended by then."""
        self.listener: StepListener | None = None
        self.on_interrupt: Callable[[AioinferError], None] | None = None
        """Is told of a fault that new workers can cure. If None, every fault is final."""
        self.is_running = asyncio.Event()
        """Is clear from an interruption until `resume`."""
        self.is_running.set()
        callbacks = self._on_report, self._on_exit
        self.local: RankGroup = (
            WorkerGroup(config, *callbacks, guest, replica, host_memory_fd)
            if devices is None
            else SharedGroup(config, *callbacks, replica, host_memory_fd, devices)
        )
        self.cluster = Cluster(config, self.fail)
        self.cluster.departure.add_done_callback(self._on_departure)
        self.remote = RemoteRanks(config, replica, self.cluster, self._on_report, self._on_exit)
        self.watchdog = Watchdog(config.world_size, config, self._is_serving)
        self.diagnosis = Diagnosis(config, self.local, self.cluster, self.watchdog)
        self.arena: ArenaWriter | None = None
        self._calls = Calls(config.world_size)
        self._startup_call, self.startup_answers = self._calls.begin()
        """The ranks' answers to the latest start-up message, which at first is `Open`."""
        self._blamed: Sequence[int] = ()
        self._steps_in_flight = 0
        self._calls_under_deadline: set[asyncio.Future[Any]] = set()
        self._busy_threads = 0
        self._closed: asyncio.Future[None] = asyncio.Future()
        self._tasks = Tasks(self.fail)
        self._suspicions = Tasks(self.fail)

    @property
    def heartbeats(self) -> Sequence[protocol.Heartbeat]:
        return self.watchdog.heartbeats

    @property
    def problem(self) -> str | None:
        """Why the ranks are not healthy. A stall shows here well before its deadline."""
        if self.fault.done():
            return str(self.fault.result())
        stall = self.watchdog.warning()
        return None if stall is None else self.diagnosis.describe(stall)

    @property
    def blamed(self) -> Sequence[int]:
        """The ranks at fault, without the ranks that are only waiting for them."""
        if self.fault.done() or not self.is_running.is_set():
            return self._blamed
        stall = self.watchdog.warning()
        return () if stall is None else stall.ranks

    def store(self, tokens: "array[int]") -> int | None:
        assert self.arena is not None
        if (prompt := self.arena.store(tokens)) is not None:
            self.remote.store(prompt, tokens)
        return prompt

    def submit(self, step: Step | None) -> None:
        assert self.arena is not None
        if step is not None:
            self.arena.end_step()
            self._steps_in_flight += 1
        self.broadcast(protocol.Flush() if step is None else step)

    def submit_masks(self, masks: Masks) -> None:
        self.broadcast(masks)

    def broadcast(self, message: protocol.ToRank) -> None:
        self.remote.broadcast(message)
        self.local.broadcast(message)

    def send(self, command: RankCommand[Any]) -> None:
        """Have every rank run a command, and wait for no answer."""
        self.broadcast(protocol.Call(NO_ANSWER, command))

    def call(self, command: RankCommand[T]) -> asyncio.Task[list[T]]:
        """Send every rank a command now. The task gives the answers in the order of the ranks."""

        async def gather() -> list[T]:
            return [command.decode_answer(each) for each in await self.unless_fault(answers)]

        id, answers = self._calls.begin()
        if not command.runs_beside_steps:
            self._calls_under_deadline.add(answers)
            answers.add_done_callback(self._calls_under_deadline.discard)
        self.broadcast(protocol.Call(id, command))
        return asyncio.create_task(gather())

    async def ask(self, message: protocol.Connect | protocol.Load) -> list[Any]:
        """Send the next start-up message, and return every rank's answer."""
        self._startup_call, self.startup_answers = self._calls.begin()
        self.broadcast(message)
        answers = await self.unless_fault(self.startup_answers)
        self.broadcast(protocol.Ping())  # so that /health shows the new phase at once
        return answers

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run the leader's own blocking work, under the deadline."""
        self._busy_threads += 1
        try:
            return await self.unless_fault(in_daemon(work))
        finally:
            self._busy_threads -= 1

    async def unless_fault(self, work: Awaitable[T]) -> T:
        """Return the result of `work`, or cancel it and raise if the ranks end first."""
        result = asyncio.ensure_future(work)
        endings: list[asyncio.Future[Any]] = [result, self.fault, self._closed]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not result.cancel() and not result.cancelled():
                result.exception()  # asyncio would log an error that a fault has overtaken
        if self.fault.done():
            raise self.fault.result()
        if self._closed.done():
            raise UnavailableError("The server is shutting down.")
        return result.result()

    def start_watching(self) -> None:
        self._tasks.spawn(self._watch())

    def resume(self) -> None:
        """End an interruption, once new ranks have loaded the model."""
        assert self.arena is not None
        self.arena.clear()
        self._blamed = ()
        self.is_running.set()

    def fail(self, error: AioinferError) -> None:
        if not self.fault.done():
            self.fault.set_result(error)
            self.cluster.end(error)
            self.local.kill()

    async def close(self) -> None:
        self._closed.set_result(None)
        self._tasks.cancel()
        self._suspicions.cancel()
        await self.cluster.close()  # first, or the other hosts would take our going for a fault
        await self.local.close()
        if self.arena is not None:
            self.arena.close()

    def _is_serving(self) -> bool:
        return self.listener is not None and self.is_running.is_set()

    def _expects_progress(self) -> bool:
        return bool(self._steps_in_flight or self._calls_under_deadline or not self._is_serving())

    async def _watch(self) -> None:
        while not self.fault.done():
            stall = await self.watchdog.until_stalled(
                lambda: self.broadcast(protocol.Ping()), self._expects_progress
            )
            error = self.diagnosis.of_stall(stall, self._is_serving())
            if self.is_running.is_set():
                self._on_fault(error, () if stall.symptom is Symptom.WAITING else stall.ranks)
            else:
                self.fail(FaultError(f"The restart has failed. {error}"))

    def _on_fault(self, error: AioinferError, blamed: Sequence[int]) -> None:
        if self.fault.done():
            return
        self._blamed = blamed
        is_curable = all(map(self.local.can_replace, blamed))
        if self.on_interrupt and is_curable and not isinstance(error, CheckpointChangedError):
            self._interrupt(error)
        else:
            self.fail(error)

    def _interrupt(self, error: AioinferError) -> None:
        """Pause the engine, kill the workers, and forget all work that was under way."""
        assert self.listener is not None and self.on_interrupt is not None
        if self.is_running.is_set():
            self.listener.on_restart()
        self.is_running.clear()
        self._steps_in_flight = 0
        self._suspicions.cancel()
        self._calls.fail(CallInterruptedError())
        self._startup_call, self.startup_answers = self._calls.begin()
        self.watchdog.reset()
        self.on_interrupt(error)  # first, since our own rank will hold the GIL as it frees memory
        self.remote.interrupt()
        self.local.interrupt()

    def _on_report(self, rank: int, report: protocol.Report) -> None:
        if self._closed.done() or self.fault.done():
            return
        match report:
            case StepResult():
                self._on_result(report)
            case protocol.Heartbeat():
                if rank == 0 and self._busy_threads:
                    report = protocol.Heartbeat(report.phase, report.ticks, busy=True)
                self.watchdog.record(rank, report)
            case protocol.Answer():
                self._calls.answer(report.id, rank, report.value)
            case protocol.Failed():
                self.watchdog.record(rank, report.heartbeat)
                self._suspicions.spawn(self._blame_failure(rank, report))
            case _:
                self._calls.answer(self._startup_call, rank, report)

    def _on_result(self, result: StepResult) -> None:
        """A result has passed through every rank, so all of them have read the step's prompts."""
        assert self.arena is not None and self.listener is not None
        self.arena.release_step()
        self._steps_in_flight -= 1
        try:
            self.listener.on_result(result)
        except Exception as error:  # the loop would only log it, and every request would hang
            log.exception("Unforeseen error in the engine")
            self.fail(FaultError(f"The engine failed: {type(error).__name__}: {error}"))

    def _on_exit(self, rank: int, ending: str) -> None:
        if not self._closed.done():
            self._on_fault(self.diagnosis.of_exit(rank, ending), [rank])

    def _on_departure(self, host: asyncio.Future[str]) -> None:
        if self.listener is None:  # no request is running, so there is nothing to drain
            self.fail(departure_error(host.result()))

    async def _blame_failure(self, rank: int, failed: protocol.Failed) -> None:
        """A rank that fails in a transfer is probably a victim, so wait for the true cause."""
        was_waiting = failed.heartbeat.waiting
        if was_waiting:
            await asyncio.sleep(_PEER_DEATH_WAIT)
        self._on_fault(self.diagnosis.of_failure(rank, failed), () if was_waiting else [rank])
