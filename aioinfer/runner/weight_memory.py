"""Gives the memory of a rank's weights back to the device, and takes it again.

The tensors themselves live on, so the layers that hold them need not know. Only their storage
comes and goes.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from aioinfer.kernels.quantized import tensors_of
from aioinfer.machine.device import Device
from aioinfer.models.network import Network

SLAB_BYTES = 256 << 20  # torch rounds a pinned allocation up to a power of two

_Sizes = dict[UntypedStorage, int]
"""Storages, each with the bytes that it has while it is on the device."""


class _HostCopy:
    """The bytes of some storages in host memory, one after another."""

    def __init__(self, sizes: _Sizes, device: Device, on_progress: Callable[[], None]) -> None:
        self._sizes = sizes
        self._on_progress = on_progress
        self._slabs = []
        for num_left in range(sum(sizes.values()), 0, -SLAB_BYTES):
            self._slabs.append(device.host_zeros((min(num_left, SLAB_BYTES),), torch.uint8))
            on_progress()
        for on_device, on_host in self._pieces():
            on_host.copy_(on_device)

    def copy_back(self) -> None:
        for on_device, on_host in self._pieces():
            on_device.copy_(on_host, non_blocking=True)

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        offset = 0
        for storage in self._sizes:
            rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            while len(rest):
                slab, start = divmod(offset, SLAB_BYTES)
                on_host = self._slabs[slab][start : start + len(rest)]
                yield rest[: len(on_host)], on_host
                rest = rest[len(on_host) :]
                offset += len(on_host)
                self._on_progress()


class WeightMemory:
    def __init__(self, model: Network, device: Device, on_progress: Callable[[], None]) -> None:
        self._model = model
        self._device = device
        self._on_progress = on_progress
        self._freed: _Sizes = {}
        self._constants: _HostCopy | None = None
        self._values: _HostCopy | None = None

    def count_bytes(self) -> int:
        """The bytes that the weights take while they are on the device."""
        return sum(_sizes(tensor for _, tensor in self._model.named_tensors()).values())

    def free(self, keeps_values: bool) -> None:
        """The values are kept in host memory, where a CPU's already are, or else they are lost.

        Constants, which no checkpoint holds, are always kept.
        """
        if not keeps_values:
            self._values = None
        if self._freed or (keeps_values and not self._device.is_gpu):
            return
        stored, constants = self._storages()
        self._constants = _HostCopy(constants, self._device, self._on_progress)
        if keeps_values:
            self._values = _HostCopy(stored, self._device, self._on_progress)
        table = self._model.adapters  # needs no copy, since a store on the host has every adapter
        self._freed = stored | constants | _sizes([] if table is None else [table.values])
        self._free_storages()

    def restore(self) -> None:
        """Take the memory again, or raise `torch.OutOfMemoryError` and change nothing."""
        if not self._freed:
            return
        try:
            for storage, nbytes in self._freed.items():
                self._device.reallocate(storage, nbytes)
        except torch.OutOfMemoryError:
            self._free_storages()
            raise
        for copy in filter(None, (self._constants, self._values)):
            copy.copy_back()
        if self._model.adapters is not None:
            self._model.adapters.values.zero_()
        self._device.synchronize()
        self._freed = {}
        self._constants = None
        self._values = None

    def _storages(self) -> tuple[_Sizes, _Sizes]:
        """The storages that a checkpoint fills, and those that hold constants."""
        stored: list[Tensor] = []
        constants: list[Tensor] = []
        for network in filter(None, (self._model, self._model.drafter)):
            for parameter in network.parameters.values():
                is_stored = any(slot.recipe.sources for slot in parameter.slots())
                (stored if is_stored else constants).extend(tensors_of(parameter.value).values())
        return _sizes(stored), _sizes(constants)

    def _free_storages(self) -> None:
        for storage in self._freed:
            self._device.free(storage)


def _sizes(tensors: Iterable[Tensor]) -> _Sizes:
    """Memory that torch did not allocate, such as a table that stays on the host, is left out."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage: storage.nbytes() for storage in storages if storage.resizable()}
