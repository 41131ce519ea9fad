"""Rank 0's side of the group's life. Whatever it waits for, it waits under a deadline."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from aioinfer.actors import protocol
from aioinfer.actors.adapter_reads import RESTARTED, AdapterReads
from aioinfer.actors.arena import ArenaWriter, arena_tokens
from aioinfer.actors.diagnosis import Diagnosis
from aioinfer.actors.hosts.agreement import check_devices
from aioinfer.actors.hosts.cluster import Cluster
from aioinfer.actors.restarts import Restarts
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.watchdog import Symptom, Watchdog
from aioinfer.actors.worker_group import WorkerGroup
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.identity import FileIdentity, identify_weights, weights_fingerprint
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.errors import (
    AioinferError,
    CheckpointChangedError,
    ConfigError,
    FaultError,
    UnavailableError,
    typed,
)
from aioinfer.loader import Checkpoint
from aioinfer.specs.messages import Limits, Masks, Step, StepListener, StepResult

log = logging.getLogger(__name__)

T = TypeVar("T")
A = TypeVar("A", bound=protocol.Answer)

_PEER_DEATH_WAIT = 1.0  # seconds for a death to show, after a peer has complained of its connection


class Leader:
    """Implements `Ranks`. A fault that no restart cures ends all ranks, and settles `fault`."""

    def __init__(
        self, config: Config, progress: Progress, guest: bool = False, replica: int = 0
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.fault: asyncio.Future[AioinferError] = self._loop.create_future()
        self.departure: asyncio.Future[UnavailableError] = self._loop.create_future()
        """Another host has been told to stop, and waits for the running requests to end."""
        self.listener: StepListener | None = None
        self.capability: int | None = None
        """The lowest compute capability of the ranks' GPUs."""
        self.fallbacks: list[str] = []
        """What any rank runs without, having found it faulty at start."""
        self.connected = protocol.Connected()
        self.weight_files: dict[str, FileIdentity] = {}
        """The files as every rank must find them, at the start and at each restart."""
        self.restarts = Restarts(config)
        """The whole server's allowance, on which other replicas draw too."""
        self.epoch = 0
        """How often this group has been restarted."""
        self.recovering_from: AioinferError | None = None
        self.on_recovery: Callable[[], None] = lambda: None
        """Told when `recovering_from` has changed."""
        self._blamed: Sequence[int] = ()
        self._recovery: asyncio.Task[None] | None = None
        self._config = config
        self._progress = progress
        self._group = WorkerGroup(config, self._on_report, self._on_exit, guest, replica)
        self._cluster = Cluster(config, self._on_report, self._on_exit, self.fail, self._on_leaving)
        self._watchdog = Watchdog(config.world_size)
        self._diagnosis = Diagnosis(config, self._group, self._cluster, self._watchdog)
        self._arena: ArenaWriter | None = None
        self._answers: list[asyncio.Future[protocol.Answer]] = []
        self._adapters = AdapterReads(config.world_size, self._broadcast)
        self._steps_in_flight = 0
        self._threads = 0
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def heartbeats(self) -> Sequence[protocol.Heartbeat]:
        return self._watchdog.heartbeats

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for worker in self._group.workers.values()]

    @property
    def problem(self) -> str | None:
        """Why the group is not healthy, which shows well before a deadline ends it."""
        if self.fault.done():
            return str(self.fault.result())
        stall = self._watchdog.stall(longer_than=self._timeout / 3)
        return None if stall is None else self._diagnosis.describe(stall)

    @property
    def blamed(self) -> Sequence[int]:
        """The ranks at fault, and not those that wait for them."""
        if self.fault.done() or self.recovering_from:
            return self._blamed
        stall = self._watchdog.stall(longer_than=self._timeout / 3)
        return () if stall is None else stall.ranks

    async def open(self) -> list[protocol.Opened]:
        self._expect_answers()
        if self._config.nnodes > 1:
            self._watchdog.record(0, protocol.Heartbeat("waiting for the other hosts"))
            await self._cluster.gather()
            if self.fault.done():
                raise self.fault.result()
        await self._group.start(self._progress, self._cluster.interface, self._on_launch)
        self._spawn(self._keep_watch())
        devices = await self._all_answers(protocol.Opened)
        check_devices(self._config, devices)
        self.capability = min(
            (each.capability for each in devices if each.capability), default=None
        )
        return devices

    async def connect(self, backend: str) -> None:
        if self._config.world_size > 1:
            self._diagnosis.backend, self._diagnosis.probing = backend, True
            is_local = self._config.nnodes == 1
            store = (
                protocol.Connect(self._group.store_fd) if is_local else self._cluster.open_store()
            )
            self.connected = (await self._ask(protocol.Connected, store))[0]
            self._diagnosis.probing = False
            if report := self.connected.symm_mem_report:
                log.log(logging.INFO if self.connected.uses_symm_mem else logging.WARNING, report)

    async def measure(self) -> protocol.Measured:
        return (await self._ask(protocol.Measured, protocol.Measure()))[0]

    async def load(self, checkpoint: Checkpoint, tensors: TensorIndex | None) -> Limits:
        self.weight_files = await self.in_thread(lambda: identify_weights(tensors))
        longest = self._config.max_model_len or checkpoint.spec.max_length
        size = arena_tokens(longest, checkpoint.spec.vision is not None)
        self._arena = ArenaWriter(self._group.arena_fd, size)
        mark = ""
        if self._config.nnodes > 1:
            mark = await self.in_thread(lambda: weights_fingerprint(tensors))
        load = protocol.Load(
            checkpoint.encoded_spec,
            tensors,
            self._group.arena_fd,
            mark,
            self.capability,
            size,
            files=self.weight_files,
        )
        limits = await self._load(load)
        self._reload = replace(load, limits=limits)
        return limits

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Rank 0's own blocking work, under the deadline."""
        result = in_daemon(work)
        self._threads += 1
        try:
            return await self._unless_fault(result)
        finally:
            result.cancel()  # nobody is left to hear how it ends
            self._threads -= 1

    def store(self, tokens: "array[int]") -> int | None:
        assert self._arena is not None
        if (prompt := self._arena.store(tokens)) is not None:
            self._cluster.store(prompt, tokens)
        return prompt

    def submit(self, step: Step | None) -> None:
        assert self._arena is not None
        if step is not None:
            self._arena.end_step()
            self._steps_in_flight += 1
        self._broadcast(protocol.Flush() if step is None else step)

    def submit_masks(self, masks: Masks) -> None:
        self._broadcast(masks)

    async def read_adapter(self, id: int, adapter: AdapterSpec) -> None:
        work = protocol.ReadAdapter(id, adapter)
        problem: str | None = RESTARTED
        while problem == RESTARTED:
            while self._recovery is not None and not self._recovery.done():
                await asyncio.wait([self._recovery])
            reading = self._loop.create_task(self._adapters.read(work))
            try:
                problem = await self._unless_fault(reading)
            finally:
                reading.cancel()
        if problem:
            raise ConfigError(f"{adapter.file} cannot be loaded: {problem}.")
        self._adapters.keep(work)

    def drop_adapter(self, id: int) -> None:
        self._adapters.drop(id)

    def fail(self, error: AioinferError) -> None:
        if not self.fault.done():
            self.fault.set_result(error)
            self._cluster.end(error)
            self._group.kill()

    async def close(self) -> None:
        self._closed.set_result(None)
        for task in self._tasks:
            task.cancel()
        await self._cluster.close()  # first, or the others would take our going for a fault
        await self._group.close()
        if self._arena is not None:
            self._arena.close()

    @property
    def _timeout(self) -> float:
        return self._config.step_timeout if self._is_serving else self._config.startup_timeout

    @property
    def _is_serving(self) -> bool:
        return self.listener is not None and self.recovering_from is None

    async def _load(self, load: protocol.Load) -> Limits:
        answers = await self._ask(protocol.Loaded, load)
        self.fallbacks = sorted({name for each in answers for name in each.fallbacks})
        return answers[0].limits

    def _broadcast(self, command: protocol.Command) -> None:
        self._cluster.broadcast(command)
        self._group.broadcast(command)

    async def _ask(self, kind: type[A], work: protocol.Work) -> list[A]:
        self._expect_answers()
        self._broadcast(work)
        return await self._all_answers(kind)

    def _expect_answers(self) -> None:
        self._answers = [self._loop.create_future() for _ in range(self._config.world_size)]

    async def _all_answers(self, kind: type[A]) -> list[A]:
        answers = await self._unless_fault(asyncio.gather(*self._answers))
        self._broadcast(protocol.Ping())
        return [answer for answer in answers if isinstance(answer, kind)]

    async def _unless_fault(self, result: asyncio.Future[T]) -> T:
        endings: list[asyncio.Future[Any]] = [result, self.fault, self._closed]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if self.fault.done():
            raise self.fault.result()
        if self._closed.done():
            raise UnavailableError("The server is shutting down.")
        return result.result()

    async def _keep_watch(self) -> None:
        interval = self._config.watch_interval
        while not self.fault.done():
            self._broadcast(protocol.Ping())
            await asyncio.sleep(interval)
            self._watchdog.advance(interval, self._steps_in_flight > 0 or not self._is_serving)
            if stall := self._watchdog.stall(longer_than=self._timeout):
                error = self._diagnosis.of_stall(stall, self._is_serving)
                if self.recovering_from:
                    self.fail(FaultError(f"The restart has failed. {error}"))
                else:
                    self._on_fault(error, () if stall.symptom is Symptom.WAITING else stall.ranks)

    def _on_fault(self, error: AioinferError, blamed: Sequence[int]) -> None:
        """Only workers can be replaced, and only on one host."""
        if self.fault.done():
            return None
        self._blamed = blamed
        if self.listener is None or 0 in blamed or self._config.nnodes > 1:
            return self.fail(error)
        if isinstance(error, CheckpointChangedError):
            return self.fail(error)
        if not self.restarts.take():
            return self.fail(type(error)(self.restarts.explain(error)))
        log.error("%s Replacing the workers.", error)
        if self.recovering_from is None:
            self.listener.on_restart()
        self.recovering_from, self._steps_in_flight = error, 0
        self.epoch += 1
        self._group.interrupt()
        self._adapters.interrupt()
        self._watchdog.reset()
        self._expect_answers()
        if self._recovery is not None:
            self._recovery.cancel()
        self._recovery = self._spawn(self._recover())
        self.on_recovery()
        return None

    async def _recover(self) -> None:
        assert self._arena is not None and self.listener is not None
        began = time.monotonic()
        try:
            await self._group.replace_workers()
            devices = await self._all_answers(protocol.Opened)
            self._group.forget_old_stores()
            await self.connect(devices[0].backend)
            await self._load(self._reload)
            lost_adapters = await self._adapters.read_again()
        except Exception as error:
            self.fail(typed(error))
            return
        log.info("Recovered in %.1f s", time.monotonic() - began)
        self._arena.clear()
        self.recovering_from, self._blamed = None, ()
        self.listener.on_resume(lost_adapters)
        self.on_recovery()

    def _on_report(self, rank: int, report: protocol.Report) -> None:
        if self._closed.done() or self.fault.done():
            return
        match report:
            case StepResult():
                self._on_result(report)
            case protocol.Heartbeat():
                if rank == 0 and self._threads:
                    report = protocol.Heartbeat(report.phase, report.ticks, busy=True)
                self._watchdog.record(rank, report)
            case protocol.AdapterRead():
                self._adapters.on_report(rank, report)
            case protocol.Failed():
                self._watchdog.record(rank, report.heartbeat)
                self._spawn(self._blame_failure(rank, report, self.epoch))
            case _:
                self._answers[rank].set_result(report)

    def _on_result(self, result: StepResult) -> None:
        """A result has passed through every rank, so it is also their receipt for the prompts."""
        assert self._arena is not None and self.listener is not None
        self._arena.release_step()
        self._steps_in_flight -= 1
        try:
            self.listener.on_result(result)
        except Exception as error:  # or the loop would log it, and every request would hang
            log.exception("Unforeseen error in the engine")
            self.fail(FaultError(f"The engine failed: {type(error).__name__}: {error}"))

    def _on_launch(self) -> None:
        if self.listener is not None:
            self.listener.on_launch()

    def _on_exit(self, rank: int, ending: str) -> None:
        if not self._closed.done():
            self._on_fault(self._diagnosis.of_exit(rank, ending), [rank])

    def _on_leaving(self, host: str) -> None:
        error = UnavailableError(f"The group has stopped, because {host} was told to.")
        if self.listener is None:
            self.fail(error)
        elif not self.departure.done():
            self.departure.set_result(error)

    async def _blame_failure(self, rank: int, failed: protocol.Failed, epoch: int) -> None:
        if is_echo := failed.heartbeat.waiting:
            await asyncio.sleep(_PEER_DEATH_WAIT)
        if epoch == self.epoch:  # or its cause has been dealt with
            self._on_fault(self._diagnosis.of_failure(rank, failed), () if is_echo else [rank])

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
