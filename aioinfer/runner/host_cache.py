"""KV cache offloading on one rank: blocks in pinned host memory, and copies to and from them."""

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
"""Contiguous runs of host memory, each with the slice of a batch's bytes that it holds."""


class HostCache:
    """A block is contiguous on the host, with all its layers together.

    A batch of blocks is gathered on the device, and copied in as few contiguous runs as possible.
    """

    def __init__(
        self, cache: KVCache, limits: Limits, device: Device, on_progress: Callable[[], None]
    ) -> None:
        self._device = device
        self._groups = limits.groups
        self._views = [cache.blocks_of(group) for group in range(len(limits.groups))]
        self.block_bytes = [sum(map(_block_bytes, views)) for views in self._views]
        """The size of each group's block on this rank."""
        self._page_bytes = cache.page_bytes
        self._slab_pages = max(1, SLAB_BYTES // max(1, cache.page_bytes))
        self._slabs = []
        for first in range(0, limits.host_pages, self._slab_pages):
            nbytes = min(self._slab_pages, limits.host_pages - first) * cache.page_bytes
            self._slabs.append(device.host_zeros((nbytes,), torch.uint8))
            on_progress()
        self._slab_views = [slab.numpy().data for slab in self._slabs]
        self._fences: deque[tuple[int, Fence]] = deque()
        self._latest_id = 0

    @property
    def layout(self) -> object:
        """What a block of each group holds, and in which pieces."""
        return [
            (group.window, group.recurrent, [tuple(view.shape[2:]) for view in views])
            for group, views in zip(self._groups, self._views, strict=True)
        ]

    def memory_of(self, group: int, host_id: int) -> memoryview:
        """A block's bytes, for any thread to use while no transfer does."""
        size = self.block_bytes[group]
        page, place = divmod(host_id, self._groups[group].blocks_per_page)
        slab, page = divmod(page, self._slab_pages)
        start = page * self._page_bytes + place * size
        return self._slab_views[slab][start : start + size]

    def start(self, transfers: Transfers) -> None:
        """Start transfers that belong to no step."""
        with self.around_copies(transfers):
            pass

    @contextmanager
    def around_copies(self, transfers: Transfers) -> Iterator[None]:
        """Stores go before a step's copies within the cache, and loads after them."""
        self._start(transfers.number, transfers.stores, self._store)
        self._wait(transfers.pending_transfer_id)
        yield
        self._start(transfers.number + 1, transfers.loads, self._load)
        self._wait(transfers.pending_transfer_id)

    def transferred(self) -> int:
        """The id up to which all transfers have finished."""
        while self._fences and self._fences[0][1].is_done():
            self._fences.popleft()
        return self._fences[0][0] - 1 if self._fences else self._latest_id

    def _start(
        self, transfer_id: int, packed: bytes, copy: Callable[[list[Tensor], Tensor, _Runs], None]
    ) -> None:
        self._latest_id = transfer_id
        if packed:
            self._fences.append(
                (transfer_id, self._device.beside(partial(self._copy_in_batches, packed, copy)))
            )

    def _wait(self, transfer_id: int) -> None:
        """Transfers finish in order, so waiting for the last one up to that id is enough."""
        if fences := [fence for id, fence in self._fences if id <= transfer_id]:
            fences[-1].wait()

    def _copy_in_batches(
        self, packed: bytes, copy: Callable[[list[Tensor], Tensor, _Runs], None]
    ) -> None:
        entries = np.frombuffer(packed, np.int32).reshape(-1, 3).astype(np.int64)
        entries = entries[entries[:, 2].argsort()]
        for group, views in enumerate(self._views):
            if not views:  # a pipeline stage may have no layer of that kind
                continue
            group_entries = entries[entries[:, 0] == group]
            per_page = self._groups[group].blocks_per_page
            size = self.block_bytes[group]
            batch_size = max(1, COPY_BYTES // size)
            for start in range(0, len(group_entries), batch_size):
                _, blocks, host_ids = group_entries[start : start + batch_size].T
                index = self._device.upload(np.array(np.divmod(blocks, per_page)))
                copy(views, index, self._runs(host_ids, per_page, size))

    def _runs(self, host_ids: NDArray[np.int64], per_page: int, size: int) -> _Runs:
        slabs, pages = np.divmod(host_ids // per_page, self._slab_pages)
        starts = pages * self._page_bytes + host_ids % per_page * size
        cuts = np.flatnonzero((np.diff(starts) != size) | (np.diff(slabs) != 0)) + 1
        return [
            (self._slabs[slabs[a]][starts[a] : starts[b - 1] + size], slice(a * size, b * size))
            for a, b in pairwise([0, *cuts.tolist(), len(host_ids)])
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
        for view, part in zip(views, records.split(sizes, 1), strict=True):
            blocks = part.clone(memory_format=torch.contiguous_format) if len(views) > 1 else part
            view[index[0], index[1]] = blocks.view(view.dtype).view(-1, *view.shape[2:])


def _block_bytes(view: Tensor) -> int:
    return view.shape[2:].numel() * view.element_size()
