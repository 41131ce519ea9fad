"""Starts a replica's ranks: open, connect, load. A recovery repeats that with new workers."""

import logging
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from aioinfer.actors import protocol
from aioinfer.actors.adapters import RankAdapters
from aioinfer.actors.arena import ArenaWriter, arena_tokens
from aioinfer.actors.hosts.agreement import check_devices
from aioinfer.actors.leader import Leader
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.identity import FileIdentity, identify_weights, weights_fingerprint
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.loader import Checkpoint
from aioinfer.specs.messages import Limits

log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, config: Config, leader: Leader, progress: Progress) -> None:
        self._config = config
        self._leader = leader
        self._progress = progress
        self.adapters = RankAdapters(leader)
        self.devices: Sequence[protocol.Opened] = ()
        self.connected = protocol.Connected()
        self.fallbacks: list[str] = []
        """What any rank runs without, because it failed its check at start."""
        self.weight_files: dict[str, FileIdentity] = {}
        """The files as every rank on this host must find them, at the start and at each restart."""
        self.fingerprint = ""
        """A hash of the weights that is equal for every host's copy. Empty with one host."""

    @property
    def capability(self) -> int | None:
        """The lowest compute capability among the ranks' GPUs."""
        return min((each.capability for each in self.devices if each.capability), default=None)

    async def open(self, listener: socket.socket | None = None) -> None:
        """Wait for the other hosts, at `listener` or at --master-port, and open every device."""
        leader = self._leader
        if leader.cluster.expects_hosts:
            leader.watchdog.record(0, protocol.Heartbeat("waiting for the other hosts"))
            await leader.cluster.gather(listener)
            if leader.fault.done():
                raise leader.fault.result()
        await leader.local.start(self._progress, leader.remote.interface, self._on_launch)
        leader.start_watching()
        devices = await leader.unless_fault(leader.startup_answers)
        leader.broadcast(protocol.Ping())
        check_devices(
            dict(zip(leader.remote.hosts, devices[:: self._config.ranks_per_host], strict=True))
        )
        self.devices = devices

    async def connect(self) -> None:
        if self._config.world_size == 1:
            return
        leader = self._leader
        leader.diagnosis.backend = self.devices[0].backend
        leader.diagnosis.is_probing = True
        store = leader.remote.open_store() or protocol.Connect(leader.local.store_fd)
        self.connected = (await leader.ask(store))[0]
        leader.diagnosis.is_probing = False
        if report := self.connected.symm_mem_report:
            log.log(logging.INFO if self.connected.uses_symm_mem else logging.WARNING, report)

    async def load(self, checkpoint: Checkpoint, tensors: TensorIndex | None) -> Limits:
        leader = self._leader
        self.weight_files = await leader.in_thread(lambda: identify_weights(tensors))
        self.weight_files |= checkpoint.pooler.weight_files
        if self._config.nnodes > 1:
            self.fingerprint = await leader.in_thread(lambda: weights_fingerprint(tensors))
        longest = self._config.max_model_len or checkpoint.spec.max_length
        size = arena_tokens(longest, checkpoint.spec.vision is not None)
        leader.arena = ArenaWriter(leader.local.arena_fd, size)
        load = protocol.Load(
            checkpoint.encoded_spec,
            tensors,
            leader.local.arena_fd,
            self.fingerprint,
            self.capability,
            size,
            files=self.weight_files,
        )
        limits = await self._load(load)
        self._reload = replace(load, limits=limits)
        return limits

    async def recover(self) -> None:
        """After an interruption, replace the workers on every host and let the engine go on."""
        leader = self._leader
        assert leader.listener is not None
        leader.remote.replace_workers()
        await leader.local.replace_workers()
        await leader.unless_fault(leader.startup_answers)
        leader.local.forget_old_stores()
        await self.connect()
        await self._load(self._reload)
        lost_adapters = await self.adapters.read_again()
        leader.resume()
        leader.listener.on_resume(lost_adapters)

    async def _load(self, load: protocol.Load) -> Limits:
        answers: list[protocol.Loaded] = await self._leader.ask(load)
        self.fallbacks = sorted({name for each in answers for name in each.fallbacks})
        return answers[0].limits

    def _on_launch(self) -> None:
        if self._leader.listener is not None:
            self._leader.listener.on_launch()
