"""Chooses a rank's kernels and captures its CUDA graphs, and falls back where either fails.

Every rank calls the same methods in the same order, and all agree on each fallback.
"""

import logging
from collections.abc import Collection

import torch
import torch.nn.functional as F

from aioinfer.base.progress import Progress
from aioinfer.config.attention import attention_backend
from aioinfer.config.model import ModelConfig
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.kernels import Kernels, reference, selection
from aioinfer.kernels.native import Native
from aioinfer.kernels.selection import KERNELS, KernelCheck, describe, require_sound
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.products import DenseProductShape
from aioinfer.kernels.table import TORCH, Candidate, KernelTable, UniformTable
from aioinfer.machine.device import Device
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.invariance import invariance_error
from aioinfer.runner.kernel_choice import KernelChoice, Rejection

log = logging.getLogger(__name__)

GRAPHS = "cuda_graphs"


class Fallbacks:
    def __init__(
        self, config: ModelConfig, device: Device, collectives: Collectives, progress: Progress
    ) -> None:
        self._config = config
        self._device = device
        self._collectives = collectives
        self._progress = progress
        self.native: Native | None = None
        """The C kernels, if they are in use."""
        self.choice: KernelChoice | None = None
        """The kernel chosen for each shape, if Triton is in use."""
        self.causes: dict[str, str] = {}
        """The cause of each fallback, by the operation's name, or under `GRAPHS` for CUDA graphs.
        """

    @property
    def wants_graphs(self) -> bool:
        config = self._config
        is_eager = config.enforce_eager or config.kernels == "torch" or GRAPHS in self.causes
        return self._device.has_graphs and not is_eager

    @property
    def wants_triton(self) -> bool:
        return self._config.kernels == "triton" or (
            self._config.kernels == "auto" and self._device.is_gpu
        )

    def choose_kernels(
        self, shapes: Collection[KernelShape], dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> KernelTable:
        on_cpu = self._config.kernels == "auto" and not self._device.is_gpu
        if self._config.kernels == "torch" or (on_cpu and dtype != torch.float32):
            return UniformTable(reference)
        self._progress.enter("checking kernels")
        rounds_inputs = on_cpu and self._config.dtype not in ("float32", "float")
        check = KernelCheck(self._device, dtype, cache_dtype, self._progress.tick, rounds_inputs)
        if on_cpu:
            return self._choose_native(check, shapes)
        if (triton := self._load_triton(dtype)) is None:
            return UniformTable(reference)
        candidates = self._candidates(triton, shapes, dtype, cache_dtype)
        self.choice = KernelChoice(candidates, check, self._collectives, self._report)
        return self.choice.table()

    def capture(self, graphs: Graphs[bool], sizes: list[int]) -> None:
        if self.choice is not None:
            own = self.choice.uncapturable
            if on_host := max(self._collectives.all_gather_values(own, list[str])):
                self.drop_graphs(f"torch's {on_host[0]} plans its work on the host")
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

    def _load_triton(self, dtype: torch.dtype) -> Kernels | None:
        """Return the Triton kernels, or None if any rank cannot load them."""
        triton = None
        own_problem = ""
        try:
            triton = selection.load_triton(self._device, dtype)
        except (ImportError, OSError, RuntimeError) as error:
            own_problem = describe(error)
        if not (problem := max(self._collectives.all_gather_values(own_problem, str))):
            return triton
        self._require_torch_allowed(f"Triton cannot be used: {problem}")
        self.causes = dict.fromkeys(KERNELS, problem)
        log.warning("SLOWER: using torch's kernels, since Triton cannot be used: %s", problem)
        self.drop_graphs("torch's attention plans its work on the host")
        return None

    def _candidates(
        self,
        triton: Kernels,
        shapes: Collection[KernelShape],
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
    ) -> dict[KernelShape, list[Candidate]]:
        from aioinfer.kernels.candidates import candidates_for
        from aioinfer.kernels.candidates.base import Target
        from aioinfer.kernels.candidates.invariant import InvariantCandidates
        from aioinfer.kernels.triton.tiling import gpu_of
        from aioinfer.kernels.tuning.results import Results

        backend = attention_backend(self._config.attention_backend)
        target = Target(triton, gpu_of(self._device.id), dtype, cache_dtype, backend)
        if self._config.batch_invariant:
            return {shape: InvariantCandidates(shape, target).defaults() for shape in shapes}
        results = Results(self._device.name)
        ranked = {}
        num_tuned = 0
        for shape in shapes:
            candidates = candidates_for(shape, target)
            winner = results.read(candidates) if candidates.knobs() else None
            ranked[shape] = candidates.ranked(winner.settings if winner else {})
            if winner is not None:
                num_tuned += 1
        if num_tuned:
            log.info("Found the results of `aioinfer tune` for %d kernel shapes", num_tuned)
        return ranked

    def _report(self, rejection: Rejection) -> None:
        operation, shape, rejected, successor, cause = rejection
        if successor == TORCH:
            self._require_torch_allowed(f"No Triton kernel passes for {shape}: {cause}")
        self.causes[operation] = cause
        log.warning(
            "SLOWER: %s runs as %s, since %s failed: %s. That is only for %s.",
            *(operation, successor, rejected, cause, shape),
        )

    def _require_torch_allowed(self, problem: str) -> None:
        """Raise if the flags forbid falling back to torch's kernels."""
        if self._config.batch_invariant:
            raise invariance_error(problem)
        if self._config.kernels == "triton":
            raise ConfigError(f"{problem}. Try --kernels auto, which falls back to torch's.")

    def _choose_native(self, check: KernelCheck, shapes: Collection[KernelShape]) -> KernelTable:
        """Use all of the C kernels or none, since a compiler that broke one cannot be trusted."""
        dense = {shape for shape in shapes if isinstance(shape, DenseProductShape)}
        try:
            native = selection.load_native(check.rounds_inputs)
        except Exception as error:  # from the compiler, the dynamic loader or a first matmul
            problem = describe(error)
        else:
            faults = check.faults(native, {*shapes} - dense)
            problem = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
        if problem:
            self._require_torch_allowed(f"the C kernels cannot be used: {problem}")
            self.causes = dict.fromkeys(KERNELS, problem)
            log.warning("SLOWER: using torch's kernels. Ours need gcc (or $CC): %s", problem)
            return UniformTable(reference)
        self.native = native
        blas = Candidate(TORCH, F.linear)
        return {shape: blas.for_shape(shape) if shape in dense else native for shape in shapes}
