"""All that differs between a CPU and a CUDA device."""

import ctypes
import gc
import math
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.machine import cpus, nvidia
from aioinfer.specs.parallel import ParallelState


@dataclass(frozen=True, slots=True)
class Download:
    """Tensors on their way to the host."""

    tensors: Sequence[Tensor]
    arrival: Callable[[], None] | None = None
    """Blocks until the tensors are on the host. None if they already are."""

    def wait(self) -> Sequence[Tensor]:
        if self.arrival is not None:
            self.arrival()
        return self.tensors


class Fence:
    """Marks the end of some work on the side stream. On a CPU the work is already done."""

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        """Make work that is queued from now on wait for the fence. The host does not wait."""


class _CudaFence(Fence):
    def __init__(self, event: torch.cuda.Event) -> None:
        self._event = event

    def is_done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        torch.cuda.current_stream().wait_event(self._event)


class Device:
    """A CPU, where every operation is done by the time it returns."""

    name = "CPU"
    backend = "gloo"
    has_graphs = False
    capability: int | None = None
    """A GPU's compute capability, such as 90 for an H100."""
    is_large = False
    """Whether the GPU has the memory and the FLOPS for larger steps. An A100 lacks the FLOPS."""

    def __init__(self) -> None:
        self.id = torch.device("cpu")

    @property
    def is_gpu(self) -> bool:
        return self.id.type != "cpu"

    @property
    def is_capturing(self) -> bool:
        return False

    def use_own_stream(self, others: "Iterable[Device]") -> None:
        """Work on a stream that none of the other models on this GPU has."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Queue a copy of `array`, which may change as soon as this returns."""
        return torch.from_numpy(array.copy())

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        """`upload` into an existing tensor."""
        target.numpy()[...] = array

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return Download(tensors)

    def host_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate zeroed host memory, which is pinned for a GPU. Any thread may call this."""
        return torch.zeros(shape, dtype=dtype, device=self.id)

    def host_copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """Copy a host tensor into new host memory, which is pinned for a GPU."""
        return source.to(dtype, copy=True)

    def beside(self, work: Callable[[], None]) -> Fence:
        """Queue `work` on a side stream, after all that is queued. Later steps overlap it."""
        work()
        return Fence()

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def release(self) -> None:
        """Give back the memory of tensors that nothing refers to any more."""
        gc.collect()  # a runner is a reference cycle
        self.release_unused()

    def release_unused(self) -> None:
        """Give back the freed memory that torch keeps for later tensors."""

    def free(self, storage: UntypedStorage) -> None:
        """Drop a storage's content. A CPU keeps the addresses, which the C kernels have noted."""
        start = storage.data_ptr()
        gap = -start % mmap.PAGESIZE
        if (num_pages := (storage.nbytes() - gap) // mmap.PAGESIZE) > 0:
            size = ctypes.c_size_t(num_pages * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start + gap), size, mmap.MADV_DONTNEED)

    def reallocate(self, storage: UntypedStorage, nbytes: int) -> None:
        """Undo `free`. On a GPU the address changes, so no graph may have outlived `free`."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` without running it, and return a function that replays it."""
        raise NotImplementedError(f"{self.name} has no graphs")

    def memory_share(self, fraction: float) -> int:
        """The bytes that this rank may use in all. A CPU's ranks compete for theirs."""
        return psutil.virtual_memory().available

    def spare_memory(self, fraction: float, dummy_run: Callable[[], object]) -> int:
        """The bytes of the share that stay free while `dummy_run` runs and its result lives."""
        return self.memory_share(fraction)


class CudaDevice(Device):
    has_graphs = True

    # What the driver holds is outside torch's count. The card's own count would include whatever
    # a neighbour allocates meanwhile, so these are allowances.
    CONTEXT_BYTES = 768 << 20  # with library code
    NCCL_BYTES = 768 << 20
    LATER_BYTES = 512 << 20  # every bucket's executable graph, and fragments in torch's cache

    def __init__(self, index: int, *, uses_nccl: bool = False) -> None:
        self.id = torch.device("cuda", index)
        torch.cuda.set_device(self.id)
        # torch prefers cuDNN's attention on Hopper and later. It builds a plan for each new shape,
        # which would stall every stream at each new image size. The switch is process-wide.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.name = torch.cuda.get_device_name(self.id)
        major, minor = torch.cuda.get_device_capability(self.id)
        self.capability = 10 * major + minor
        self.is_large = major >= 9 and torch.cuda.mem_get_info()[1] >= 70 << 30
        self._untracked = self.CONTEXT_BYTES + (self.NCCL_BYTES if uses_nccl else 0)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []
        # The default stream cannot be captured. With one stream for everything, dummy runs make
        # the cuBLAS workspace that graphs then use, and it does not end up in their pool.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._side = torch.cuda.Stream()

    @property
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def use_own_stream(self, others: Iterable[Device]) -> None:
        """torch hands out its few streams in rotation, so a new one may be in use already."""
        taken = [each._stream for each in others if isinstance(each, CudaDevice)]
        for _ in taken:
            if self._stream in taken:
                self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)

    # torch's pinned allocator does not reuse a buffer until the copy that reads it has run.
    def upload(self, array: NDArray[Any]) -> Tensor:
        return _pinned(array).to(self.id, non_blocking=True)

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(_pinned(array), non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # pinned by torch
        event = torch.cuda.Event(blocking=True)  # sleeps: the next step is already queued
        event.record()
        return Download(copies, event.synchronize)

    def host_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.id):  # or another thread would open GPU 0
            return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def host_copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.id):
            return torch.empty(source.shape, dtype=dtype, pin_memory=True).copy_(source)

    def beside(self, work: Callable[[], None]) -> Fence:
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            work()
        return _CudaFence(self._side.record_event())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.id)

    def release_unused(self) -> None:
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # torch caches pinned memory too, such as an offloaded cache's

    def free(self, storage: UntypedStorage) -> None:
        storage.resize_(0)

    def reallocate(self, storage: UntypedStorage, nbytes: int) -> None:
        storage.resize_(nbytes)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture a CUDA graph, without the `torch.cuda.graph` context manager.

        The context manager empties the allocator's cache for every bucket, which is slow, and hides
        from `spare_memory` that the cache and the graphs' pool are both held while serving. It also
        leaves its stream current when a capture fails.
        """
        sibling = next(iter(self._graphs), None)  # a pool ends with its last graph
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # NCCL's watchdog thread queries events meanwhile, which the global mode forbids.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
            graph.capture_end()
        except BaseException:
            self._abandon(graph, pool)
            raise
        self._graphs.add(graph)
        return graph.replay

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """Make the stream and the allocator fit for eager work, unless torch has done so."""
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                graph.capture_end()
        with suppress(RuntimeError):  # older torch skips this when the capture is invalid
            torch._C._cuda_endAllocateToPool(self.id.index, pool)
        # The partial graph holds NCCL's communicator, so aborting that would wait for ever.
        with suppress(RuntimeError):
            graph.reset()
        self._failed_graphs.append(graph)  # an empty shell, to which torch's allocator may refer

    def memory_share(self, fraction: float) -> int:
        free, total = torch.cuda.mem_get_info()
        share = math.floor(total * fraction) - self._untracked
        return min(share, free + torch.cuda.memory_reserved())

    def spare_memory(self, fraction: float, dummy_run: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        kept = dummy_run()
        spare = self.memory_share(fraction) - torch.cuda.max_memory_reserved() - self.LATER_BYTES
        del kept
        self.release()  # now: a graph freed in the midst of a capture would ruin it
        return spare


def _pinned(array: NDArray[Any]) -> Tensor:
    """Copy `array` into pinned memory. `from_numpy` would warn if the array is read-only."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    tensor.numpy()[...] = array
    return tensor


def open_device(config: ModelConfig, parallel: ParallelState, guest: bool = False) -> Device:
    """Call this on the thread that will do the work: torch's settings are per thread."""
    neighbours = config.devices_per_host
    index = (config.devices or range(neighbours))[parallel.global_rank % neighbours]
    if config.device == "cpu" or (config.device == "auto" and not nvidia.has_gpu()):
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, cpus.usable_cores() // neighbours))
        return Device()
    if not torch.cuda.is_available():
        raise nvidia.why_unusable(torch.version.cuda)
    if (found := torch.cuda.device_count()) < neighbours:
        replicas = f"-dp {config.data_parallel_size} " if config.data_parallel_size > 1 else ""
        raise ConfigError(
            f"{replicas}-tp {parallel.tp_size} -pp {parallel.pp_size} needs {neighbours} GPUs "
            f"here, and {found} are visible. Check CUDA_VISIBLE_DEVICES, or ask for fewer."
        )
    torch.set_num_threads(1)
    try:
        card: Any = torch.cuda.get_device_properties(index)
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        if guest:
            os.sched_setaffinity(0, cpus.near(address))  # this thread alone
        else:
            cpus.confine(cpus.near(address))
        return CudaDevice(index, uses_nccl=parallel.world_size > 1)
    except RuntimeError as error:
        raise UnavailableError(f"GPU {index} cannot be opened: {error}") from error
