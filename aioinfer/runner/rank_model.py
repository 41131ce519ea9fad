"""A rank's model between its steps: puts it to sleep, wakes it, and gives it new weights.

Asleep, a rank has no runner, and so no KV cache, graphs, tapes or buffers. Waking makes a new one
with the kernels and sizes that the start chose, so nothing is compiled, checked or measured again.
"""

import ctypes
import gc
import weakref

import torch

from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.identity import WeightFiles, unchanged
from aioinfer.checkpoint.update import Update, UpdateCheck
from aioinfer.errors import UnavailableError
from aioinfer.loader.update import check_update, load_update
from aioinfer.runner.disk.cache import DiskCache
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.runner.startup import Startup
from aioinfer.runner.weight_memory import WeightMemory
from aioinfer.specs.messages import Limits


class RankModel:
    """The caller keeps steps away from every method but `check_update`."""

    runner: ModelRunner | None
    """None while the model sleeps, and during a restart."""

    def __init__(self, startup: Startup, started_from: WeightFiles, limits: Limits | None) -> None:
        self._started_from = started_from
        self._device = startup.device
        self._on_progress = startup.progress.tick
        with unchanged(started_from.identities):
            runner = startup.run(started_from.tensors, limits)
        self._adopt(startup, runner)
        self._network = runner.model
        self._memory = WeightMemory(runner.model, self._device, self._on_progress)
        self.sizes = self._memory.count_bytes(), runner.cache.nbytes
        """The bytes of the weights and of the KV cache, while the model is awake."""
        self.disk = DiskCache(startup.config, startup.parallel.rank)
        self._has_values = True
        """False from a sleep that discards the weights until the next load."""

    def restart(self, startup: Startup) -> None:
        """Start again beside new peers, awake, and with the weights that this rank has kept."""
        self._memory.restore()
        if not self._has_values:
            self.load(None)
        self._adopt(startup, startup.run(self._started_from.tensors, self.limits, self._network))

    def drop_runner(self) -> None:
        """Free the KV cache, the graphs and the step's buffers."""
        if self.runner is None:
            return
        runner = weakref.ref(self.runner)
        self.runner = None
        self._device.release()
        if runner() is not None and gc.get_freeze_count():  # as after a server's start
            gc.unfreeze()
            self._device.release()
            gc.freeze()
        _trim_heap()

    def free_weights(self, keeps_values: bool) -> None:
        self._has_values &= keeps_values
        try:
            self._memory.free(self._has_values)
        except RuntimeError as error:  # from pinning
            raise _no_room("The host", error) from None
        finally:
            self._device.release_unused()

    def restore_weights(self) -> None:
        """Weights that were discarded get their memory, and must then be loaded."""
        try:
            self._memory.restore()
        except torch.OutOfMemoryError as error:
            raise _no_room("The device", error) from None
        finally:
            self._device.release_unused()

    def wake(self) -> None:
        """All of a replica's ranks call this together. If one has no room, all of them raise."""
        if self.runner is not None:
            return
        assert self._has_values
        startup = self._startup
        problem = None
        try:
            self._memory.restore()
            self.runner = startup.new_runner(self._network, self.limits, self.adapters)
        except torch.OutOfMemoryError as error:
            problem = _no_room("The device", error)
        if not startup.fallbacks.on_every_rank(problem is None):
            self.runner = None
            self._device.release()
            raise problem or UnavailableError("Another rank's device has no room for the model.")
        assert self.runner is not None
        self._device.release_unused()
        startup.warm_up(self.runner)

    def check_update(self, update: Update) -> UpdateCheck:
        """Raise if the new weights do not fit the model. Nothing is changed."""
        return check_update(
            self._network, update, self._started_from, self._device, self._on_progress
        )

    def load(self, update: Update | None) -> None:
        """Load an update that every rank has checked, or else the start's checkpoint."""
        self._has_values = False
        load_update(self._network, update, self._started_from, self._device, self._on_progress)
        self._has_values = True
        _trim_heap()

    def _adopt(self, startup: Startup, runner: ModelRunner) -> None:
        self._startup = startup
        self.runner = runner
        self.limits = runner.limits
        self.adapters = runner.adapters
        _trim_heap()  # or the heap keeps the probe's and the checks' buffers


def _no_room(where: str, error: Exception) -> UnavailableError:
    return UnavailableError(f"{where} has no room for the model: {one_line(error)}.")


def _trim_heap() -> None:
    ctypes.CDLL(None).malloc_trim(0)
