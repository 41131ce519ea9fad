"""Collects a trainer's tensors in host memory, where every rank on the host can read them.

The tensors become safetensors files that have no name on any disk, and that end with the process.
An update is thus whole before any weight is overwritten, and is there again for a restarted rank.
"""

import os
import weakref
from collections.abc import Iterable

import torch
from safetensors.torch import save
from torch import Tensor

from aioinfer.errors import ConfigError

FILE_BYTES = 512 << 20  # a file is made in one piece, which takes twice as much memory for a moment


class StagedTensors:
    """The files last as long as this object."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Each tensor is copied as it arrives, so the sender may reuse one buffer for all."""
        self.files: list[str] = []
        names: set[str] = set()
        unwritten: dict[str, Tensor] = {}
        nbytes = 0
        for name, tensor in tensors:
            check_tensor(name, tensor)
            if name in names:
                raise ConfigError(f"{name} comes twice.")
            names.add(name)
            unwritten[name] = tensor.detach().to(
                "cpu", copy=True, memory_format=torch.contiguous_format
            )
            nbytes += tensor.nbytes
            if nbytes >= FILE_BYTES:
                self._write(unwritten)
                unwritten = {}
                nbytes = 0
        self._write(unwritten)

    def _write(self, tensors: dict[str, Tensor]) -> None:
        fd = os.memfd_create("weights")
        weakref.finalize(self, os.close, fd)
        with open(fd, "wb", closefd=False) as file:
            file.write(save(tensors))
        self.files.append(f"/proc/{os.getpid()}/fd/{fd}")


def check_tensor(name: object, tensor: object) -> None:
    if not (isinstance(name, str) and isinstance(tensor, Tensor)):
        raise ConfigError(
            "New weights must be pairs of a name and a tensor, and one is a pair of "
            f"{type(name).__name__} and {type(tensor).__name__}."
        )
    if hasattr(tensor, "full_tensor"):
        raise ConfigError(f"{name} is a DTensor, which has only a shard. Pass its `full_tensor()`.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ConfigError(f"{name} is a meta or a sparse tensor. Pass one that has all its values.")
