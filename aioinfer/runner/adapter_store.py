"""Every loaded adapter, on the host, cut for this rank and ready to be copied into a slot."""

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
    """A file is read once, so nothing that later happens to it can reach a step."""

    def __init__(self, table: AdapterTable, device: Device, in_memory: int | None) -> None:
        self._table = table
        self._device = device
        self._most_in_memory = in_memory
        self._lines: dict[int, Tensor] = {}
        self._in_memory: set[int] = set()

    @torch.no_grad()
    def read(self, id: int, adapter: AdapterSpec) -> None:
        """For a thread of its own, beside the steps. It raises whatever reading does."""
        values = self._table.values
        shape = (adapter.rank, values.shape[2])
        fits = self._most_in_memory is None or len(self._in_memory) < self._most_in_memory
        lines = (self._device.host_zeros if fits else _paged_zeros)(shape, values.dtype)
        file = Path(adapter.file)
        before = identify(file)
        if sha256_of(file) != adapter.sha256:
            raise ValueError("it has changed since the adapter was loaded")
        self._table.lay_out(adapter, _tensors_in(file), lines)
        if identify(file) != before:
            raise ValueError("it changed while it was being read")
        self._lines[id] = lines
        if fits:
            self._in_memory.add(id)

    def swap_in(self, slot: int, id: int) -> None:
        self._table.swap_in(slot, self._lines[id])

    def drop(self, id: int) -> None:
        self._lines.pop(id, None)
        self._in_memory.discard(id)


def _tensors_in(file: Path) -> Mapping[str, Tensor]:
    """Never mapped: were the file rewritten meanwhile, that would be a SIGBUS."""
    if file.suffix == ".safetensors":
        return load_file(file, backend="pread")
    tensors: Mapping[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True)
    return tensors


def _paged_zeros(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """In a file with no name, whose pages the kernel keeps by recent use."""
    size = shape[0] * shape[1] * dtype.itemsize
    with tempfile.TemporaryFile(dir="/var/tmp") as file:  # unlike /tmp, hardly ever in memory
        os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)
