"""A rank's offloaded blocks in pinned host memory, and their copies to and from the KV cache."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device, Fence
from aioinfer.runner.kv_cache import COPY_BYTES, KVCache
from aioinfer.specs.messages import Limits, Transfers

SLAB_BYTES = 1 << 30  # torch rounds a pinned allocation up to a power of two

_Runs = list[tuple[Tensor, slice]]
"""Pieces of host memory, each with the part of a batch's bytes that it holds."""


class HostCache:
    """A block is one record here. A batch is gathered on the device, and crosses in runs."""

    def __init__(
        self, cache: KVCache, limits: Limits, device: Device, on_progress: Callable[[], None]
    ) -> None:
        self._device = device
        self._groups = limits.groups
        self._views = [cache.blocks_of(group) for group in range(len(limits.groups))]
        self._page_bytes = cache.page_bytes
        self._slab_pages = max(1, SLAB_BYTES // max(1, cache.page_bytes))
        self._slabs = []
        for first in range(0, limits.host_pages, self._slab_pages):
            nbytes = min(self._slab_pages, limits.host_pages - first) * cache.page_bytes
            self._slabs.append(device.host_zeros((nbytes,), torch.uint8))
            on_progress()
        self._fences: deque[tuple[int, Fence]] = deque()
        self._latest = 0

    @contextmanager
    def around_copies(self, transfers: Transfers) -> Iterator[None]:
        """Stores go before a step's copies within the cache, and loads after them."""
        self._start(transfers.number, transfers.stores, self._store)
        self._wait(transfers.pending_transfer_id)
        yield
        self._start(transfers.number + 1, transfers.loads, self._load)
        self._wait(transfers.pending_transfer_id)

    def transferred(self) -> int:
        """The number up to which all transfers have ended."""
        while self._fences and self._fences[0][1].is_done():
            self._fences.popleft()
        return self._fences[0][0] - 1 if self._fences else self._latest

    def _start(
        self, number: int, packed: bytes, copy: Callable[[list[Tensor], Tensor, _Runs], None]
    ) -> None:
        self._latest = number
        if packed:
            self._fences.append((number, self._device.beside(partial(self._each, packed, copy))))

    def _wait(self, number: int) -> None:
        """They end in order, so the last one is enough."""
        if fences := [fence for own, fence in self._fences if own <= number]:
            fences[-1].wait()

    def _each(self, packed: bytes, copy: Callable[[list[Tensor], Tensor, _Runs], None]) -> None:
        entries = np.frombuffer(packed, np.int32).reshape(-1, 3).astype(np.int64)
        entries = entries[entries[:, 2].argsort()]
        for group, views in enumerate(self._views):
            if not views:  # a pipeline stage may have no layer of that kind
                continue
            own, per_page = entries[entries[:, 0] == group], self._groups[group].blocks_per_page
            size = sum(map(_block_bytes, views))
            most = max(1, COPY_BYTES // size)
            for start in range(0, len(own), most):
                _, blocks, places = own[start : start + most].T
                index = self._device.upload(np.array(np.divmod(blocks, per_page)))
                copy(views, index, self._runs(places, per_page, size))

    def _runs(self, places: NDArray[np.int64], per_page: int, size: int) -> _Runs:
        slabs, pages = np.divmod(places // per_page, self._slab_pages)
        starts = pages * self._page_bytes + places % per_page * size
        cuts = np.flatnonzero((np.diff(starts) != size) | (np.diff(slabs) != 0)) + 1
        return [
            (self._slabs[slabs[a]][starts[a] : starts[b - 1] + size], slice(a * size, b * size))
            for a, b in pairwise([0, *cuts.tolist(), len(places)])
        ]

    def _store(self, views: list[Tensor], index: Tensor, runs: _Runs) -> None:
        parts = [view[index[0], index[1]].flatten(1).view(torch.uint8) for view in views]
        records = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten()
        for memory, part in runs:
            memory.copy_(records[part], non_blocking=True)

    def _load(self, views: list[Tensor], index: Tensor, runs: _Runs) -> None:
        sizes = [*map(_block_bytes, views)]
        records = index.new_empty((index.shape[1], sum(sizes)), dtype=torch.uint8)
        for memory, part in runs:
            records.view(-1)[part].copy_(memory, non_blocking=True)
        for view, own in zip(views, records.split(sizes, 1), strict=True):
            blocks = own.clone(memory_format=torch.contiguous_format) if len(views) > 1 else own
            view[index[0], index[1]] = blocks.view(view.dtype).view(-1, *view.shape[2:])


def _block_bytes(view: Tensor) -> int:
    return view.shape[2:].numel() * view.element_size()
