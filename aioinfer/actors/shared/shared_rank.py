"""A rank that shares its device with other models' ranks, and works only in its turn.

Each such rank keeps a thread and a CUDA stream of its own. torch holds its modes for each thread,
so a load can pause halfway while another model steps. And freeing one model's graphs frees their
stream's cuBLAS workspace, which must not be another model's.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from aioinfer.actors import protocol
from aioinfer.actors.rank import Rank
from aioinfer.actors.shared.device_queue import DeviceQueue, Worker
from aioinfer.base.log_context import MODEL_NAME
from aioinfer.base.progress import Progress
from aioinfer.specs.messages import Step

if TYPE_CHECKING:
    from aioinfer.machine.device import Device, Fence

_MIN_SLICE = 0.02  # seconds that long work runs before it lets waiting steps go first


@dataclass
class SharedDevice:
    """What the ranks on one device have in common."""

    queue: DeviceQueue = field(default_factory=DeviceQueue)
    opened: "dict[Rank, Device]" = field(default_factory=dict)
    last_with_peers: "tuple[Rank, Fence] | None" = None
    """The last rank that may have launched collectives, and the end of its work on the GPU."""


class _HookedProgress(Progress):
    def __init__(self, on_tick: Callable[[], None]) -> None:
        super().__init__()
        self._on_tick = on_tick

    def tick(self) -> None:
        self._on_tick()
        super().tick()


class SharedRank(Rank):
    def __init__(self, shared: SharedDevice, on_report: Callable[[protocol.Report], None]) -> None:
        self._shared = shared
        self._queue = shared.queue
        self._worker = Worker()
        self._has_ended = False
        self._has_device = False
        self._slice_end: float | None = None
        """When the work under way is to let others go first. None in a step, which never does."""
        self._progressed_at = time.monotonic()
        self._beats_in_queue = 0
        super().__init__(_HookedProgress(self._on_tick), on_report)

    @property
    def is_stuck(self) -> bool:
        """Whether the rank holds the device, and has made no progress within its deadline."""
        config = self._config
        timeout = config.step_timeout if self._worker.is_loaded else config.startup_timeout
        return self._has_device and time.monotonic() - self._progressed_at > timeout

    @property
    def waits_for_peers(self) -> bool:
        return self._has_device and self._progress.waiting

    def heartbeat(self) -> protocol.Heartbeat:
        """Waiting for a turn is no standstill, since the rank that has the device is watched."""
        beat = super().heartbeat()
        is_queued = self._queue.is_behind_others(self._worker)
        self._beats_in_queue += is_queued
        ticks = beat.ticks + self._beats_in_queue
        return replace(beat, ticks=ticks, waiting=beat.waiting or is_queued)

    def give_up_turns(self) -> None:
        self._has_ended = True
        self._has_device = False
        self._queue.remove_all(self._worker)

    def release(self) -> None:
        """Leave the peers out of turn: one that waits for this rank may hold up another device."""
        if self._opened and not self._device.is_gpu:
            self._collectives.disconnect()
        super().release()

    def _enqueue(self, work: protocol.Work) -> None:
        if isinstance(work, protocol.Open):
            self._config = work.config
            self._worker.has_peers = work.parallel.world_size > 1
        if not self._has_ended:
            self._queue.add(self._worker)
            super()._enqueue(work)
        if self._has_ended:  # also if the rank's thread has ended just now
            self._queue.remove_all(self._worker)

    def _attempt(self) -> bool:
        """However the rank ends, the work that it leaves undone must not keep others waiting."""
        try:
            return super()._attempt()
        finally:
            self.give_up_turns()

    def _do(self, work: protocol.Work) -> None:
        self._queue.wait_for_turn(self._worker)
        is_short = isinstance(work, Step | protocol.Flush)
        self._slice_end = None if is_short else time.monotonic() + _MIN_SLICE
        self._progress.tick()  # raises if the rank was dismissed while it waited
        self._has_device = True
        if self._worker.has_peers and self._opened and self._device.is_gpu:
            self._do_after_other_collectives(work)
        else:
            super()._do(work)
        self._has_device = False
        self._slice_end = None
        self._worker.is_loaded |= isinstance(work, protocol.Load)
        self._queue.end_turn(self._worker)

    def _do_after_other_collectives(self, work: protocol.Work) -> None:
        """NCCL needs the collectives of two communicators to run in one order on every GPU."""
        if (last := self._shared.last_with_peers) and last[0] is not self:
            last[1].wait()
        super()._do(work)
        self._shared.last_with_peers = self, self._device.beside(lambda: None)

    def _on_tick(self) -> None:
        """Long work, such as a load, takes half of the device's time while others wait."""
        now = self._progressed_at = time.monotonic()
        if self._slice_end is None or now < self._slice_end:
            return
        is_own_thread = threading.current_thread() is self._thread
        if is_own_thread and self._opened and not self._device.is_capturing:
            self._has_device = False
            self._queue.step_aside(self._worker)
            self._progressed_at = time.monotonic()
            self._has_device = True
            self._slice_end = self._progressed_at + max(_MIN_SLICE, self._progressed_at - now)

    def _open_device(self, work: protocol.Open) -> "Device":
        MODEL_NAME.set(work.config.model_names[0])
        device = super()._open_device(work)
        device.use_own_stream(self._shared.opened.values())
        self._shared.opened[self] = device
        return device

    def _free(self) -> None:
        """Free the memory in a turn, since that would ruin another model's capture of a graph."""
        cleaner = Worker(is_loaded=True)
        self._queue.add(cleaner)
        self._queue.wait_for_turn(cleaner)
        try:
            del self._shared.opened[self]
            super()._free()
            self._device.synchronize()  # raises if this rank has broken the device
        finally:
            self._queue.end_turn(cleaner)
        ctypes.CDLL(None).malloc_trim(0)
