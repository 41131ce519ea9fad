"""Which operations run in torch because our kernels failed, and whether CUDA graphs are lost.

Every rank calls the same methods in the same order, and they agree on each fallback.
"""

import logging
from collections.abc import Collection, Mapping

import torch

from aioinfer.config import Config
from aioinfer.device import Device
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.kernels import Kernels, reference, selection
from aioinfer.kernels.selection import CAPTURABLE, KERNELS, KernelCheck, describe, require_sound
from aioinfer.kernels.shapes import KernelShape
from aioinfer.progress import Progress
from aioinfer.runner.graphs import Graphs

log = logging.getLogger(__name__)

GRAPHS = "cuda_graphs"
_ELSEWHERE = "it failed on another rank"


class Fallbacks:
    def __init__(
        self, config: Config, device: Device, collectives: Collectives, progress: Progress
    ) -> None:
        self._config = config
        self._device = device
        self._collectives = collectives
        self._progress = progress
        self._fast: Kernels = reference
        self.causes: dict[str, str] = {}
        """Why each has fallen back, by the name of a kernel or `GRAPHS`."""

    @property
    def kernels(self) -> Kernels:
        return self.kernels_without(())

    @property
    def uses_triton(self) -> bool:
        """For any operation. All ranks give the same answer."""
        asked = self._config.kernels
        is_tried = asked == "triton" or (asked == "auto" and self._device.is_gpu)
        return is_tried and not self.causes.keys() >= {*KERNELS}

    @property
    def wants_graphs(self) -> bool:
        config = self._config
        is_eager = config.enforce_eager or config.kernels == "torch" or GRAPHS in self.causes
        return self._device.has_graphs and not is_eager

    def kernels_without(self, names: Collection[str]) -> Kernels:
        """Those in use, if the named ones fell back too."""
        return selection.with_fallbacks(self._fast, {*self.causes, *names} - {GRAPHS})

    def choose_kernels(
        self, shapes: Collection[KernelShape], dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> Kernels:
        on_cpu = self._config.kernels == "auto" and not self._device.is_gpu
        if self._config.kernels == "torch" or (on_cpu and dtype != torch.float32):
            return reference
        self._progress.enter("checking kernels")
        check = KernelCheck(self._device, dtype, cache_dtype, self._progress.tick)
        if on_cpu:
            self._choose_native(check, shapes)
            return self._fast
        try:
            self._fast = selection.load_triton(self._device, dtype)
        except (ImportError, OSError, RuntimeError) as error:
            self.fall_back(dict.fromkeys(KERNELS, describe(error)))
        else:
            self.fall_back(check.faults(self._fast, shapes))
        return self.kernels

    def fall_back(self, faults: Mapping[str, str]) -> None:
        """Run in torch the kernels that this rank, or any other, has found a fault in."""
        if self.on_every_rank(not faults):
            return
        failed = [name for name in KERNELS if not self.on_every_rank(name not in faults)]
        causes = {name: faults.get(name, _ELSEWHERE) for name in failed}
        if self._config.kernels == "triton":
            name = next(iter(faults), failed[0])
            raise ConfigError(
                f"The Triton kernel {name} cannot be used: {causes[name]}. "
                "Try --kernels auto, which lets it fall back to torch's."
            )
        self.causes |= causes
        for name, cause in causes.items():
            log.warning("SLOWER: using torch's %s, not Triton's: %s", name, cause)
        if on_host := [name for name in failed if name not in CAPTURABLE]:
            self.drop_graphs(f"torch's {on_host[0]} plans its work on the host")

    def capture(self, graphs: Graphs[bool], sizes: list[int]) -> None:
        if not self.wants_graphs:
            return
        problem = None
        try:
            graphs.capture(sizes)
        except RuntimeError as error:
            problem = str(error)
            log.warning("A CUDA graph could not be captured: %s", problem)
            require_sound(self._device, f"A CUDA graph could not be captured: {problem}")
        if not self.on_every_rank(problem is None):
            graphs.discard()
            self.drop_graphs(problem or "another rank failed")

    def drop_graphs(self, cause: str) -> None:
        if self.wants_graphs:
            self.causes[GRAPHS] = cause
            log.warning("SLOWER: running without CUDA graphs: %s", cause)

    def on_every_rank(self, holds: bool) -> bool:
        return bool(self._collectives.all_reduce_min(holds))

    def _choose_native(self, check: KernelCheck, shapes: Collection[KernelShape]) -> None:
        """All or none, since a compiler that got one function wrong is not to be trusted."""
        try:
            kernels = selection.load_native()
        except Exception as error:  # of the compiler, the loader or the first product
            problem = describe(error)
        else:
            faults = check.faults(kernels, shapes)
            problem = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            self._fast = reference if faults else kernels
        if problem:
            self.causes = dict.fromkeys(KERNELS, problem)
            log.warning("SLOWER: using torch's kernels. Ours need gcc (or $CC): %s", problem)
