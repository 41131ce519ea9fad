"""A replica's side of data parallelism: runs what rank 0 sends, and sends back text."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from aioinfer.actors.channel import Channel, frame
from aioinfer.base.bar import avoid_resource_tracker
from aioinfer.base.progress import Progress
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta, PoolingRequest, Request
from aioinfer.errors import AioinferError, RequestError, typed
from aioinfer.multimodal.crops import Crop, ImageSpan
from aioinfer.replicas import protocol
from aioinfer.replicas.core import EngineCore, Loaded

log = logging.getLogger(__name__)


class ReplicaActor:
    """One batch of updates is on its way at a time. While rank 0 lags, the next one's merge."""

    def __init__(self, loaded: Loaded, send: Callable[[protocol.Result], None]) -> None:
        self._engine = loaded.engine
        self._structured_outputs = loaded.structured_outputs
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._reads: dict[int, asyncio.Task[None]] = {}
        self._crops: dict[bytes, Crop] = {}
        self._outbox: dict[int, protocol.Update] = {}
        self._is_sending = False

    def on_work(self, work: protocol.Work) -> None:
        match work:
            case protocol.Delivered():
                self._flush()
            case protocol.Pixels():
                self._crops[work.crop.digest] = work.crop
            case protocol.Generate():
                crops, self._crops = self._crops, {}
                self._start(work.id, partial(self._generate, work, crops))
            case protocol.Embed():
                self._start(work.id, partial(self._embed, work))
            case protocol.Abort() if work.id in self._jobs:
                self._jobs[work.id].cancel()
            case protocol.ReadAdapter():
                _keep(self._reads, work.id, self._loop.create_task(self._read_adapter(work)))
            case protocol.DropAdapter():
                if work.id in self._reads:
                    self._reads[work.id].cancel()
                self._engine.adapters.withdraw(str(work.id))
            case protocol.ResetPrefixCache():
                self._engine.reset_prefix_cache()

    def _start(self, id: int, job: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await job()
            except RequestError as error:
                kind = type(error).__name__
                self._send(protocol.Refused(id, kind, str(error), error.param, error.code))
            except AioinferError:
                pass  # the replica's own failure, of which rank 0 hears once for all
            except Exception as error:
                log.exception("Unforeseen error in a request")
                self._send(protocol.Refused(id, "", str(typed(error))))

        _keep(self._jobs, id, self._loop.create_task(run()))

    async def _generate(self, work: protocol.Generate, crops: dict[bytes, Crop]) -> None:
        images = tuple(ImageSpan(start, end, crops[key], at) for start, end, key, at in work.spans)
        request = replace(msgspec.json.decode(work.request, type=Request), images=images)
        request = await self._structured_outputs.restore(request)
        with self._engine.generate(request, work.handover) as generation:
            await generation.relay(partial(self._post, work.id, generation))

    async def _embed(self, work: protocol.Embed) -> None:
        request = msgspec.json.decode(work.request, type=PoolingRequest)
        vectors = await self._engine.embed(request, work.handover)
        self._send(protocol.Vectors(work.id, vectors.tobytes()))

    async def _read_adapter(self, work: protocol.ReadAdapter) -> None:
        adapters, name, problem = self._engine.adapters, str(work.id), None
        try:
            if name not in adapters:
                folder = str(Path(work.adapter.file).parent)
                adapters.publish(await adapters.prepare_checked(name, folder, work.adapter))
        except AioinferError as error:
            problem = str(error)
        self._send(protocol.AdapterRead(work.id, problem))

    def _post(self, id: int, generation: Generation, deltas: list[Delta]) -> None:
        if (update := self._outbox.get(id)) is None:
            update = self._outbox[id] = protocol.Update(id, deltas)
        else:
            update.deltas = Delta.join_by_choice(update.deltas + deltas)
        for delta in deltas:
            if delta.is_first:
                update.admission = generation.summary.admitted_at, generation.usage.cached_tokens
                break
        if not self._is_sending:
            self._is_sending = True
            self._loop.call_soon(self._flush)

    def _flush(self, seen: int = 0) -> None:
        """After a turn of the loop that adds no stream, so that a step's tokens share a frame."""
        if len(self._outbox) > seen:
            self._loop.call_soon(self._flush, len(self._outbox))
            return
        updates, self._outbox = list(self._outbox.values()), {}
        self._is_sending = bool(updates)
        if updates:
            self._send(protocol.Updates(updates))


def _keep(tasks: dict[int, asyncio.Task[None]], id: int, task: asyncio.Task[None]) -> None:
    tasks[id] = task
    task.add_done_callback(lambda _: tasks.pop(id, None))


async def serve(connected: socket.socket, on_ready: Callable[[], None]) -> None:
    """The life of every replica's first rank but rank 0, which ends it or hangs up."""
    loop = asyncio.get_running_loop()
    settings: asyncio.Future[protocol.Load] = loop.create_future()
    hung_up = asyncio.Event()
    progress = Progress()
    core: EngineCore
    actor: ReplicaActor
    tasks = []

    def on_command(command: protocol.Command) -> None:
        nonlocal core
        match command:
            case protocol.Open():
                core = EngineCore(command.config, progress, index=command.index)
                tasks.append(loop.create_task(live(command.config.watch_interval)))
            case protocol.Load():
                settings.set_result(command)
            case protocol.Ping():
                send(core.state())
            case _:
                actor.on_work(command)

    def send(report: protocol.Report) -> None:
        channel.send(frame(report))

    async def live(interval: float) -> None:
        nonlocal actor
        try:
            await core.open()
            while not settings.done():  # which rank 0's own deadline bounds
                progress.enter("waiting for rank 0 to find the checkpoint")
                await asyncio.wait([settings], timeout=interval)
            loaded = await core.load(settings.result().config)
            actor = ReplicaActor(loaded, send)
            on_ready()
            has_vision = loaded.checkpoint.spec.vision is not None
            send(protocol.Ready(loaded.engine.limits, has_vision, loaded.identity))
        except Exception as error:
            core.leader.fail(typed(error))
        fault = await core.leader.fault
        send(protocol.Failed(type(fault).__name__, str(fault), core.state()))

    avoid_resource_tracker()
    channel = Channel(protocol.Command, on_command, lambda _: hung_up.set(), protocol.MAX_FRAME)
    await channel.open(connected)
    await hung_up.wait()
