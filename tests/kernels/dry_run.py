"""Runs the GPU's path on the `meta` device, where tensors have shapes and no values.

Triton's launches are recorded instead of run, each with the variant that Triton would compile.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import JITFunction
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from aioinfer.config.server import Config
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.triton.tiling import Gpu
from aioinfer.machine.device import Device, Download
from aioinfer.runner.startup import Startup
from aioinfer.specs.parallel import ParallelState

# By compute capability: A100, A10, L40S, H100, B200, RTX PRO 6000.
GPUS = {
    80: Gpu(108, 163 << 10, 80),
    86: Gpu(72, 99 << 10, 86),
    89: Gpu(142, 99 << 10, 89),
    90: Gpu(132, 227 << 10, 90),
    100: Gpu(148, 227 << 10, 100),
    120: Gpu(188, 99 << 10, 120),
}


@cache
def backend_of(capability):
    return make_backend(GPUTarget("cuda", capability, 32))


@cache
def binder_of(kernel, capability):
    """Triton's own rules for what makes a variant: types, constants, ones and alignment."""
    return create_function_from_signature(kernel.signature, kernel.params, backend_of(capability))


@dataclass
class Launch:
    kernel: JITFunction
    grid: tuple
    args: tuple
    options: dict
    capability: int

    @property
    def name(self):
        return self.kernel.__name__

    def bind(self):
        return binder_of(self.kernel, self.capability)(*self.args, **self.options)

    @property
    def variant(self):
        return self.name, str(self.bind()[1:])


class Recorder(TorchDispatchMode):
    def __init__(self, capability):
        super().__init__()
        self.capability = capability
        self.launches = []
        self.events = []
        """The names of all launches, and of torch's operations that would launch something."""
        self.strict = False
        """Whether operands on the host, and waits, are an error. Start-up needs both."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self._check(operation, (args, kwargs))
        name = operation.overloadpacket.__name__
        if not operation.is_view and "empty" not in name:
            self.events.append(name)
        return operation(*args, **kwargs or {})

    def launch(self, kernel, *args, grid, warmup, **options):
        self._check(kernel, args)
        assert 0 < grid[0] < 2**31, grid
        assert all(0 < size < 2**16 for size in grid[1:]), grid
        self.launches.append(Launch(kernel, grid, args, options, self.capability))
        self.events.append(kernel.__name__)

    def wait(self, *args):
        assert not self.strict, "the host waited for the device"
        return []

    def _check(self, operation, operands):
        for operand in tree_leaves(operands) if self.strict else ():
            if isinstance(operand, torch.Tensor) and not operand.is_meta:
                raise AssertionError(f"{operation} was given a tensor on the host")


@contextmanager
def posing_as(gpu):
    """Every module of the kernels takes its device for that GPU."""
    import_module("aioinfer.kernels.candidates")  # or a module would keep the stand-in for good
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("aioinfer.") and hasattr(module, "gpu_of"):
                stack.enter_context(patch.object(module, "gpu_of", lambda device: gpu))
        yield


@contextmanager
def recording(capability=90):
    recorder = Recorder(capability)
    with (
        patch.object(JITFunction, "run", lambda *args, **more: recorder.launch(*args, **more)),
        posing_as(GPUS[capability]),
        patch.object(KernelCheck, "fault", lambda *args: None),
        patch.object(Startup, "_check_logits", lambda *args: None),
        patch.object(MetaDevice, "synchronize", recorder.wait),
        patch.object(Download, "wait", recorder.wait),
        recorder,
    ):
        yield recorder


class MetaDevice(Device):
    name = "meta"
    has_graphs = True

    def __init__(self, spare=20 << 30):
        self.id = torch.device("meta")
        self._spare = spare

    def upload(self, array):
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=self.id)

    def write(self, target, array):
        source = self.upload(array)
        assert (source.shape, source.dtype) == (target.shape, target.dtype)

    def download(self, tensors):
        return Download([])

    def capture(self, work):
        work()
        return lambda: None

    def spare_memory(self, fraction, dummy_run):
        dummy_run()
        return self._spare


class AbsentPeers:
    """Stands in for `Collectives`: the right shapes, and peers that agree to anything."""

    def __init__(self, parallel):
        self._parallel = parallel

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return x if self._parallel.tp_size == 1 else x.repeat(1, self._parallel.tp_size)

    def send_to_next_stage(self, x):
        assert x.is_contiguous()

    def receive_from_previous_stage(self, into):
        assert into.is_contiguous()

    def all_reduce_min(self, value):
        return value

    def all_gather_values(self, value, kind):
        return [value]


def start(spec, parallel=None, device=None, collectives=None, **settings):
    """Go through start-up inside `recording`, and return the runner."""
    parallel = parallel or ParallelState()
    config = Config(
        tensor_parallel_size=parallel.tp_size, pipeline_parallel_size=parallel.pp_size, **settings
    )
    return Startup(
        config, spec, parallel, device or MetaDevice(), collectives or AbsentPeers(parallel)
    ).run(None)
