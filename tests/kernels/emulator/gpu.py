"""Stands in for a GPU: each launch of a Triton kernel is compiled for that GPU, and emulated."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from unittest.mock import patch

import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from aioinfer.kernels import selection
from aioinfer.kernels import triton as kernels
from aioinfer.kernels.triton import launch, tiling
from tests.kernels.dry_run import GPUS, Launch, backend_of
from tests.kernels.emulator.kernel import Executed, Kernel

log = logging.getLogger(__name__)

Edit = Callable[[str, str], str]
"""From a kernel's name and its PTX to the PTX that runs in its place."""


@dataclass
class EmulatedGpu:
    properties: tiling.Gpu
    edit: Edit | None = None
    launches: list[Executed] = field(default_factory=list)
    _variants: dict[tuple, tuple[Kernel, list[str]]] = field(default_factory=dict)

    def run(self, function: triton.JITFunction, grid: tuple[int, ...], *args, **options) -> None:
        call = Launch(function, grid, args, options, self.properties.capability)
        arguments, *specialization = call.bind()
        key = function.cache_key, str(specialization)
        if key not in self._variants:
            self._variants[key] = self._load(call)
        kernel, parameters = self._variants[key]
        given = {name: arguments[name] for name in parameters}
        self.launches.append(kernel.launch(grid, given, seed=len(self.launches)))
        log.debug("Emulated %s", call.name)

    def _load(self, call: Launch) -> tuple[Kernel, list[str]]:
        """The kernel, and the names of the arguments that were not compiled into it."""
        compiled = _compile_to_ptx(call)
        needed = compiled.metadata.shared
        if needed > self.properties.shared_memory:
            raise OutOfResources(needed, self.properties.shared_memory, "shared memory")
        ptx = self.edit(call.name, compiled.asm["ptx"]) if self.edit else compiled.asm["ptx"]
        parameters = [name for name, kind in compiled.src.signature.items() if kind != "constexpr"]
        return _assembled(ptx, needed), parameters


_assembled = lru_cache(maxsize=128)(Kernel)


def _compile_to_ptx(call: Launch) -> triton.compiler.CompiledKernel:
    """ptxas would add a third to the time. The result has a key of its own in Triton's cache."""
    backend = backend_of(call.capability)
    options, *specialization = call.kernel._pack_args(backend, call.options, *call.bind())
    source = ASTSource(call.kernel, *specialization)
    with patch.object(CUDABackend, "make_cubin", lambda *args: b""):
        return triton.compile(source, backend.target, options.__dict__, _env_vars={"no_cubin": 1})


@contextmanager
def emulating(
    capability: int, processors: int = 4, edit: Edit | None = None
) -> Iterator[EmulatedGpu]:
    """Launches on CPU tensors run as on that GPU, in place of Triton's interpreter.

    Grids grow with the number of processors, so by default there are few.
    """
    gpu = EmulatedGpu(replace(GPUS[capability], processors=processors), edit)
    with (
        patch.object(launch, "interpret", gpu.run),
        _replacing(tiling.gpu_of, lambda device: gpu.properties),
        _replacing(selection.load_triton, lambda device, dtype: kernels),  # it refuses bfloat16
    ):
        yield gpu


@contextmanager
def _replacing(function: Callable, replacement: Callable) -> Iterator[None]:
    """Replaces a function in each module of the product that has imported it by name."""

    def rebind(old: Callable, new: Callable) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("aioinfer.") and vars(module).get(function.__name__) is old:
                setattr(module, function.__name__, new)

    replacement.__name__ = function.__name__  # so that this can be nested
    rebind(function, replacement)
    try:
        yield
    finally:
        rebind(replacement, function)
