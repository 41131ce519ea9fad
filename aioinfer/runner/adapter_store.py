"""Every loaded LoRA adapter in host memory, sharded for this rank and ready to copy into a slot."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from aioinfer.checkpoint.adapter.spec import AdapterSpec, sha256_of
from aioinfer.checkpoint.identity import identify
from aioinfer.layers.lora import AdapterTable
from aioinfer.machine.device import Device


class AdapterStore:
    """An adapter's file is read once, so later changes to the file cannot affect a step."""

    def __init__(self, table: AdapterTable, device: Device, in_memory: int | None) -> None:
        self._table = table
        self._device = device
        self._max_in_memory = in_memory
        self._weights: dict[int, Tensor] = {}
        self._in_memory: set[int] = set()

    @torch.no_grad()
    def read(self, id: int, adapter: AdapterSpec) -> None:
        """Read an adapter's weights. This runs on a thread of its own, while steps go on."""
        values = self._table.values
        shape = (adapter.rank, values.shape[2])
        fits = self._max_in_memory is None or len(self._in_memory) < self._max_in_memory
        weights = (self._device.host_zeros if fits else _paged_zeros)(shape, values.dtype)
        file = Path(adapter.file)
        before = identify(file)
        if sha256_of(file) != adapter.sha256:
            raise ValueError("it has changed since the adapter was loaded")
        self._table.lay_out(adapter, _tensors_in(file), weights)
        if identify(file) != before:
            raise ValueError("it changed while it was being read")
        self._weights[id] = weights
        if fits:
            self._in_memory.add(id)

    def swap_in(self, slot: int, id: int) -> None:
        self._table.swap_in(slot, self._weights[id])

    def drop(self, id: int) -> None:
        self._weights.pop(id, None)
        self._in_memory.discard(id)


def _tensors_in(file: Path) -> Mapping[str, Tensor]:
    """Read without mmap, which would raise SIGBUS if the file were rewritten meanwhile."""
    if file.suffix == ".safetensors":
        return load_file(file, backend="pread")
    tensors: Mapping[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True)
    return tensors


def _paged_zeros(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Zeros in an unnamed temporary file, so that the kernel can page them out when idle."""
    size = shape[0] * shape[1] * dtype.itemsize
    with tempfile.TemporaryFile(dir="/var/tmp") as file:  # unlike /tmp, hardly ever a tmpfs
        os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)
