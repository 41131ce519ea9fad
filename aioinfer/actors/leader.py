"""Rank 0's side of the group's life. Whatever it waits for, it waits under a deadline."""

import asyncio
import logging
from array import array
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from aioinfer.actors import protocol
from aioinfer.actors.arena import ArenaWriter, arena_tokens
from aioinfer.actors.diagnosis import Diagnosis
from aioinfer.actors.hosts.agreement import check_devices, fingerprint, weights_fingerprint
from aioinfer.actors.hosts.cluster import Cluster
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.watchdog import Watchdog
from aioinfer.actors.worker_group import WorkerGroup
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError
from aioinfer.loader import Checkpoint
from aioinfer.messages import Limits, Masks, Step, StepListener, StepResult
from aioinfer.progress import Progress

log = logging.getLogger(__name__)

T = TypeVar("T")
A = TypeVar("A", bound=protocol.Answer)

_PEER_DEATH_WAIT = 1.0  # seconds for a death to show, after a peer has complained of its connection


class Leader:
    """Implements `Ranks`. The first fault kills every rank, and becomes the result of `fault`."""

    def __init__(self, config: Config, progress: Progress, guest: bool = False) -> None:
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
        self._config = config
        self._progress = progress
        self._group = WorkerGroup(config, self._on_report, self._on_exit, guest)
        self._cluster = Cluster(config, self._on_report, self._on_exit, self.fail, self._on_leaving)
        self._watchdog = Watchdog(config.world_size)
        self._diagnosis = Diagnosis(config, self._group, self._cluster, self._watchdog)
        self._arena: ArenaWriter | None = None
        self._answers: list[asyncio.Future[protocol.Answer]] = []
        self._adapter_reads: dict[int, list[asyncio.Future[str | None]]] = {}
        self._steps_in_flight = 0
        self._threads = 0
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def heartbeats(self) -> Sequence[protocol.Heartbeat]:
        return self._watchdog.heartbeats

    @property
    def problem(self) -> str | None:
        """Why the group is not healthy, which shows well before a deadline ends it."""
        if self.fault.done():
            return str(self.fault.result())
        stall = self._watchdog.stall(longer_than=self._timeout / 3)
        return None if stall is None else self._diagnosis.describe(stall)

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
        self._projections = checkpoint.projections
        longest = self._config.max_model_len or checkpoint.spec.max_length
        size = arena_tokens(longest, checkpoint.spec.vision is not None)
        self._arena = ArenaWriter(self._group.arena_fd, size)
        mark = ""
        if self._config.nnodes > 1:
            mark = await self.in_thread(lambda: weights_fingerprint(tensors))
        load = protocol.Load(
            checkpoint.encoded_spec, tensors, self._group.arena_fd, mark, self.capability, size
        )
        answers = await self._ask(protocol.Loaded, load)
        self.fallbacks = sorted({name for each in answers for name in each.fallbacks})
        return answers[0].limits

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

    async def read_adapter(self, id: int, folder: Path) -> AdapterSpec:
        most = self._config.max_lora_rank
        adapter = await asyncio.to_thread(read_adapter, folder, self._projections, most)
        mark = ""
        if self._config.nnodes > 1:
            mark = await asyncio.to_thread(fingerprint, [adapter.file])
        ranks = range(self._config.world_size)
        reads = self._adapter_reads[id] = [self._loop.create_future() for _ in ranks]
        self._broadcast(protocol.ReadAdapter(id, adapter, mark))
        try:
            problems = await self._unless_fault(asyncio.gather(*reads))
            if problem := next(filter(None, problems), None):
                raise ConfigError(f"{adapter.file} cannot be loaded: {problem}.")
        except BaseException:
            self.drop_adapter(id)
            raise
        finally:
            del self._adapter_reads[id]
        return adapter

    def drop_adapter(self, id: int) -> None:
        self._broadcast(protocol.DropAdapter(id))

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
        return self._config.step_timeout if self.listener else self._config.startup_timeout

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
        while (stall := self._watchdog.stall(longer_than=self._timeout)) is None:
            self._broadcast(protocol.Ping())
            await asyncio.sleep(interval)
            self._watchdog.advance(interval, self._steps_in_flight > 0 or self.listener is None)
        self.fail(self._diagnosis.of_stall(stall, serving=self.listener is not None))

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
            case protocol.AdapterRead() if report.id in self._adapter_reads:
                self._adapter_reads[report.id][rank].set_result(report.problem)
            case protocol.AdapterRead():  # too late: the load was given up
                self.drop_adapter(report.id)
            case protocol.Failed():
                self._watchdog.record(rank, report.heartbeat)
                self._spawn(self._blame_failure(rank, report))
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
            self.fail(self._diagnosis.of_exit(rank, ending))

    def _on_leaving(self, host: str) -> None:
        error = UnavailableError(f"The group has stopped, because {host} was told to.")
        if self.listener is None:
            self.fail(error)
        elif not self.departure.done():
            self.departure.set_result(error)

    async def _blame_failure(self, rank: int, failed: protocol.Failed) -> None:
        if failed.heartbeat.waiting:
            await asyncio.sleep(_PEER_DEATH_WAIT)
        self.fail(self._diagnosis.of_failure(rank, failed))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
