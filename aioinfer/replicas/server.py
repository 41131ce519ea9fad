"""The first rank of every replica but rank 0's own: loads the replica, and serves rank 0."""

import asyncio
import os
import socket
from collections.abc import Callable

from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.protocol import Ping
from aioinfer.actors.tasks import Tasks
from aioinfer.base.bar import avoid_resource_tracker
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError
from aioinfer.replicas import protocol
from aioinfer.replicas.actor import ReplicaActor
from aioinfer.replicas.core import EngineCore
from aioinfer.replicas.settings import on_host
from aioinfer.replicas.sharing import Sharing


class ReplicaServer:
    def __init__(
        self,
        progress: Progress,
        on_ready: Callable[[], None],
        on_departure: Callable[[str], None] = lambda _: None,
        sharing: Sharing | None = None,
    ) -> None:
        """`on_departure` is given the name of a follower that was told to stop."""
        self.listener: socket.socket | None = None
        """Where the followers will join, if the replica spans several hosts."""
        self.host_memory_fd: int | None = None
        """The file for tables that stay in host memory, which the host's replicas share."""
        self._progress = progress
        self._sharing = sharing
        self._on_ready = on_ready
        self._on_departure = on_departure
        self._host_settings: Config | None = None
        self._core: EngineCore | None = None
        self._tasks = Tasks(self.fail)

    async def serve(self, connected: socket.socket) -> None:
        """Return when rank 0 hangs up."""
        avoid_resource_tracker()
        hung_up = asyncio.Event()
        self._model_settings: asyncio.Future[Config] = asyncio.Future()
        self._channel: Channel[protocol.ToReplica] = Channel(
            protocol.ToReplica, self._on_message, lambda _: hung_up.set(), protocol.MAX_FRAME
        )
        await self._channel.open(connected)
        await hung_up.wait()

    def fail(self, error: AioinferError) -> None:
        if self._core is not None:
            self._core.leader.fail(error)

    async def close(self) -> None:
        self._tasks.cancel()
        if self._core is not None:
            await self._core.close()
        elif self.host_memory_fd is not None:
            os.close(self.host_memory_fd)

    def _on_message(self, message: protocol.ToReplica) -> None:
        match message:
            case protocol.HostSettings():
                self._host_settings = message.config
            case protocol.HostMemory():
                self.host_memory_fd = message.fd
            case protocol.Open():
                self._open(self._localize(message.config), message.index)
            case protocol.Load():
                self._model_settings.set_result(self._localize(message.config))
            case Ping():
                if self._core is not None:
                    self._send(self._core.state())
            case _:
                self._actor.on_work(message)

    def _localize(self, config: Config) -> Config:
        return config if self._host_settings is None else on_host(config, self._host_settings)

    def _open(self, config: Config, index: int) -> None:
        def on_fault(fault: asyncio.Future[AioinferError]) -> None:
            error = fault.result()
            self._send(protocol.Failed(type(error).__name__, str(error), core.state()))

        core = self._core = EngineCore(
            config, self._progress, False, index, self.host_memory_fd, self._sharing
        )
        core.leader.fault.add_done_callback(on_fault)
        core.leader.cluster.departure.add_done_callback(lambda x: self._on_departure(x.result()))
        self._tasks.spawn(self._start(core, config.watch_interval))

    async def _start(self, core: EngineCore, interval: float) -> None:
        await core.lifecycle.open(self.listener)
        while not self._model_settings.done():  # rank 0's own deadline bounds this wait
            self._progress.enter("waiting for rank 0 to find the checkpoint")
            await asyncio.wait([self._model_settings], timeout=interval)
        loaded = await core.load(self._model_settings.result())
        self._actor = ReplicaActor(core, loaded, self._send)
        self._on_ready()
        has_vision = loaded.checkpoint.spec.vision is not None
        self._send(protocol.Ready(loaded.engine.limits, has_vision, loaded.identity))

    def _send(self, report: protocol.Report) -> None:
        self._channel.send(frame(report))
