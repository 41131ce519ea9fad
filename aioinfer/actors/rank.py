"""A rank's device thread. All of torch runs here, so no event loop waits on a device or a peer."""

import asyncio
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from aioinfer.actors import protocol
from aioinfer.actors.arena import ArenaReader
from aioinfer.actors.calls import NO_ANSWER
from aioinfer.actors.commands import RankContext
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.identity import WeightFiles
from aioinfer.errors import AioinferError
from aioinfer.machine.capability import for_capability
from aioinfer.specs.messages import Masks, Step

if TYPE_CHECKING:
    from aioinfer.machine.device import Device
    from aioinfer.runner.pending import PendingResult
    from aioinfer.runner.rank_model import RankModel

log = logging.getLogger(__name__)


class Rank:
    """An event loop makes a rank and sends it work, and the rank calls back on that loop."""

    def __init__(
        self,
        progress: Progress,
        on_report: Callable[[protocol.Report], None],
        on_launch: Callable[[], None] | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._progress = progress
        self._on_report = on_report
        self._on_launch = on_launch
        self._inbox: queue.SimpleQueue[protocol.Work | None] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[Masks | None] = queue.SimpleQueue()  # masks overtake steps
        self._sent = 0
        self._done = 0
        self._steps = 0
        self._step_seconds = 0.0
        self._pending: PendingResult | None = None
        self._opened = False
        self._next: protocol.Work | None = None
        self._epoch = 0
        """Counts the restarts."""
        self._working_epoch = 0
        """The epoch that the device thread has reached. Older work and reports are dropped."""
        self._model: RankModel | None = None
        self._abort: threading.Thread | None = None
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def send(self, work: protocol.Work) -> None:
        if isinstance(work, protocol.Call) and work.command.runs_beside_steps:
            threading.Thread(target=self._call_beside_steps, args=[work], daemon=True).start()
        elif isinstance(work, Masks):
            self._masks.put(work)
        else:
            self._enqueue(work)

    def reopen(self) -> None:
        """Drop all work and get ready for new peers, because the old ones have been killed."""
        self._epoch += 1
        self._masks.put(None)
        self._start_abort()
        self.send(protocol.Reopen(self._epoch))

    def stop(self) -> None:
        """Let the device thread end at its next sign of progress, which may never come."""
        self._progress.stop()
        self._inbox.put(None)
        self._masks.put(None)

    def release(self) -> None:
        """After `stop`, give back the device's memory and the peers' connections. This blocks."""
        self._thread.join(1)
        self._start_abort()
        self._thread.join()
        if self._opened:
            self._free()

    def release_at_exit(self, within: float) -> None:
        """Like `release`, but start no thread. A stuck device thread keeps what it holds."""
        self._thread.join(within)
        if self._opened and not self._thread.is_alive():
            self._free()

    def heartbeat(self) -> protocol.Heartbeat:
        progress = self._progress
        ticks = progress.ticks + len(sys.modules)  # a slow import is progress too
        busy = self._sent > self._done
        sizes = getattr(self._model, "sizes", (0, 0))  # one read, as the device thread may drop it
        return protocol.Heartbeat(
            progress.phase, ticks, busy, progress.waiting, self._steps, self._step_seconds, sizes
        )

    def _enqueue(self, work: protocol.Work) -> None:
        self._sent += 1
        self._inbox.put(work)

    def _start_abort(self) -> None:
        """Only NCCL's abort ends kernels that wait for dead peers, and so frees the device thread.

        The abort returns only once the graphs are freed, so it gets a thread of its own.
        """
        if self._opened and self._device.is_gpu and not (self._abort and self._abort.is_alive()):
            self._abort = threading.Thread(target=self._collectives.disconnect, daemon=True)
            self._abort.start()

    def _free(self) -> None:
        self._disconnect()
        self._model = None
        self._device.release()

    def _disconnect(self) -> None:
        self._pending = None
        vars(self).pop("_arena", None)
        if self._model is not None:
            self._model.drop_runner()
        self._device.release()
        if self._abort is not None:
            self._abort.join()
        self._collectives.disconnect()

    def _run(self) -> None:
        """A rank that has failed does nothing more, unless it is reopened."""
        while not self._attempt():
            while not isinstance(work := self._inbox.get(), protocol.Reopen):
                if work is None:
                    return
                self._done += 1
            self._next = work

    def _attempt(self) -> bool:
        """Work until `stop`, or report a failure and return False."""
        try:
            if not self._opened:
                self._progress.enter("importing torch")
            import torch

            with torch.inference_mode():
                while (work := self._next or self._inbox.get()) is not None:
                    self._next = None
                    if isinstance(work, protocol.Reopen):
                        self._working_epoch = work.epoch
                    if self._working_epoch == self._epoch:
                        self._do(work)
                    self._done += 1
                    self._progress.tick()
            return True
        except AioinferError as error:
            self._report(protocol.Failed(type(error).__name__, str(error), self.heartbeat()))
        except BaseException as error:
            if not (self._progress.waiting or self._progress.stopped):  # else a peer is the cause
                log.exception("Unforeseen error while %s", self._progress.phase)
            self._report(protocol.Failed("", f"{type(error).__name__}: {error}", self.heartbeat()))
        self._done += 1
        return self._progress.stopped

    def _do(self, work: protocol.Work) -> None:
        match work:
            case Step() | protocol.Flush():
                start = time.perf_counter()
                if isinstance(work, Step):
                    self._step(work)
                    self._steps += 1
                else:
                    self._report_pending()
                self._step_seconds += time.perf_counter() - start
            case protocol.Open():
                self._report(self._open(work))
            case protocol.Reopen():
                self._report(self._reopen())
            case protocol.Connect():
                self._report(self._connect(work))
            case protocol.Load():
                self._report(self._load(work))
            case protocol.Call() if self._opened:  # an earlier call was for the rank's predecessor
                self._call(work)

    def _step(self, step: Step) -> None:
        """Launch this step first, so that the device works while the engine reads the last one."""
        runner = self._model.runner if self._model else None
        assert runner is not None
        runner.forward(step, self._arena.read)
        if self._device.is_gpu and self._on_launch is not None:
            self._loop.call_soon_threadsafe(self._on_launch)
        self._report_pending()
        masks = self._masks.get() if step.masked and self._parallel.is_last_stage else None
        self._pending = runner.sample(step, masks)
        if self._pending.is_ready:
            self._report_pending()

    def _report_pending(self) -> None:
        if self._pending is not None:
            self._progress.waiting = self._parallel.world_size > 1  # a GPU waits for its peers
            result = self._pending.wait()
            self._pending = None
            self._progress.waiting = False
            if self._parallel.reports:
                self._report(result)

    def _open(self, work: protocol.Open) -> protocol.Opened:
        from aioinfer.distributed.collectives import Collectives

        self._progress.enter("opening the device")
        self._config = work.config
        self._parallel = work.parallel
        self._is_guest = work.guest
        self._host_memory_fd = work.host_memory_fd
        self._device = device = self._open_device(work)
        self._collectives = Collectives(work.parallel, device, self._progress)
        self._opened = True
        return self._describe_device()

    def _open_device(self, work: protocol.Open) -> "Device":
        from aioinfer.machine.device import open_device

        return open_device(work.config, work.parallel, work.guest)

    def _reopen(self) -> protocol.Opened:
        self._progress.waiting = False
        self._progress.enter("leaving the old group")
        self._masks = queue.SimpleQueue()
        self._disconnect()
        self._device.synchronize()  # raises if this device is the one that failed
        self._progress.enter("waiting for the new ranks")
        return self._describe_device()

    def _describe_device(self) -> protocol.Opened:
        device = self._device
        memory = device.memory_share(self._config.gpu_memory_utilization)
        return protocol.Opened(
            device.name, device.is_gpu, device.backend, memory, device.capability
        )

    def _connect(self, work: protocol.Connect) -> protocol.Connected:
        from aioinfer.distributed.probe import SymmMemProbe, probe

        self._progress.enter("connecting ranks")
        collectives = self._collectives
        if work.address is None:
            # This path stops existing when the thread ends. The store writes to its path whenever
            # it is freed, and by then the descriptor's number may belong to another file.
            own = Path("/proc/thread-self").resolve()
            collectives.connect(collectives.file_store(f"{own}/fd/{work.store_fd}"))
        else:
            collectives.connect(collectives.tcp_store(work.address, work.store_fd))
        probe(collectives, self._parallel, self._device, self._progress)
        if not self._config.enable_torch_symm_mem:
            return protocol.Connected()
        symm_mem = SymmMemProbe(self._config, collectives, self._parallel, self._device)
        return protocol.Connected(*symm_mem.run(self._progress, self._is_guest))

    def _load(self, work: protocol.Load) -> protocol.Loaded:
        self._progress.enter("checking kernels")
        from aioinfer.models.registry import decode_spec
        from aioinfer.runner.rank_model import RankModel
        from aioinfer.runner.startup import Startup

        spec = decode_spec(work.spec)
        config = for_capability(self._config, work.capability, spec.overflows_float16)
        startup = Startup(
            config,
            spec,
            self._parallel,
            self._device,
            self._collectives,
            self._progress,
            self._host_memory_fd,
        )
        if self._model is None:
            self._model = RankModel(startup, WeightFiles(work.tensors, work.files), work.limits)
        else:
            self._model.restart(startup)
        self._arena = ArenaReader(work.arena_fd)
        self._progress.enter("serving")
        return protocol.Loaded(self._model.limits, list(startup.fallbacks.causes))

    def _call(self, call: protocol.Call) -> None:
        model = self._model
        rank = RankContext(self._parallel, self._device, self._collectives, self._progress, model)
        answer = call.command.run(rank)
        if call.id != NO_ANSWER:
            self._report(protocol.Answer(call.id, msgspec.msgpack.encode(answer)))

    def _call_beside_steps(self, call: protocol.Call) -> None:
        try:
            self._call(call)
        except Exception as error:
            log.exception("Unforeseen error in %s", type(call.command).__name__)
            self._report(protocol.Failed("", f"{type(error).__name__}: {error}", self.heartbeat()))

    def _report(self, report: protocol.Report) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._deliver, report, self._working_epoch)

    def _deliver(self, report: protocol.Report, epoch: int) -> None:
        if epoch == self._epoch:
            self._on_report(report)
