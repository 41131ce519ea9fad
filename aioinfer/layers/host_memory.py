"""Host memory for tables that are too large for a GPU, whose kernels read them over the bus.

The replicas on one host keep their tables in one anonymous file, which they inherit. A rank has the
same place in it as its counterparts in the other replicas. At the start each of them writes the
same values there, so none has to wait for another. A rank that is restarted writes nothing: the
checkpoint may have changed, and the other replicas are serving from that memory. The kernel frees
the file with the last process.
"""

import mmap
import os
import weakref
from math import prod
from typing import Any

import psutil
import torch
from torch import Tensor

from aioinfer.base.units import gib
from aioinfer.errors import ConfigError

_RANK_SPAN = 1 << 44  # bytes. The file is sparse, so the gaps between ranks cost nothing
_FILLED = b"\1"  # the first byte of a rank's span, once its tables are complete
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class HostMemory:
    def __init__(self, shared_fd: int | None = None, rank: int = 0) -> None:
        """`rank` counts within its replica. With no file, the memory is private."""
        self._shared_fd = shared_fd
        self._start = rank * _RANK_SPAN
        self._offset = self._start + mmap.ALLOCATIONGRANULARITY
        self.is_filled = shared_fd is not None and os.pread(shared_fd, 1, self._start) == _FILLED
        """Whether an earlier process has written all of this rank's tables."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor on the host, which holds zeros unless another replica has written to it."""
        nbytes = prod(shape) * dtype.itemsize
        fd = self._shared_fd
        available = psutil.virtual_memory().available
        if nbytes > available + (0 if fd is None else os.fstat(fd).st_blocks * 512):
            raise ConfigError(
                f"The model keeps a table of {gib(nbytes)} in host memory, and only "
                f"{gib(available)} is available."
            )
        if fd is None:
            memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        else:
            os.posix_fallocate(fd, self._offset + nbytes - 1, 1)  # never shrinks the file
            memory = mmap.mmap(fd, nbytes, offset=self._offset)
            self._offset += nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY
        return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)

    def mark_filled(self) -> None:
        if self._shared_fd is not None:
            os.pwrite(self._shared_fd, _FILLED, self._start)


def mapped(host: Tensor, device: torch.device) -> Tensor:
    """The same memory as a tensor of `device`. For a GPU, that pins it while the tensor lives."""
    if device.type != "cuda":
        return host
    on_gpu = torch.as_tensor(_Registered(host), device=device)
    assert on_gpu.data_ptr() == host.data_ptr(), "torch copied the table to the GPU"
    return on_gpu.view(host.dtype).view(host.shape)


class _Registered:
    """Pinned host memory. With unified addressing, a GPU reads it at the host's own address."""

    def __init__(self, host: Tensor) -> None:
        runtime: Any = torch.cuda.cudart()
        address = host.data_ptr()
        if error := int(runtime.cudaHostRegister(address, host.nbytes, _PORTABLE_AND_MAPPED)):
            raise ConfigError(
                f"The model's table of {gib(host.nbytes)} cannot be pinned in host memory: "
                f"{torch.cuda.CudaError(error)}."
            )
        self._host = host
        weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (host.nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
