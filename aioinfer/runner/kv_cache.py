"""One rank's KV cache and recurrent states, and the block tables that index them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.base.units import ITEM_BYTES
from aioinfer.kernels.batch import LayerCache
from aioinfer.machine.device import Device
from aioinfer.specs.cache import CacheSpec, PagedSpec, StateSpec, entries_per_block
from aioinfer.specs.cache_layout import CacheLayout, Lane, aligned
from aioinfer.specs.messages import MAX_STATES, Limits, Step
from aioinfer.specs.parallel import UNSHARDED, Shard

_Blocks = TypeVar("_Blocks", int, NDArray[np.int32])

COPY_BYTES = 32 << 20  # copied at a time, which bounds the scratch memory


class KVCache:
    """There is a block table for each `Lane`, and so for each `Batch`.

    The first table is always paged and unsharded, because its negative slots mark a batch's
    padding. A rank whose first lane is not has a dummy first table.
    """

    def __init__(self, specs: Sequence[CacheSpec], limits: Limits, device: Device) -> None:
        self._limits = limits
        self._device = device
        self._specs = specs
        self._layout = layout = CacheLayout(specs, limits)
        self.page_bytes = layout.page_bytes
        paged = [spec for spec in specs if isinstance(spec, PagedSpec)]
        # The memory is never cleared, so that on a CPU its pages cost nothing until they are used.
        self._bytes = torch.empty(layout.nbytes, dtype=torch.uint8, device=device.id)
        self.memory = self._bytes.view(getattr(torch, paged[0].dtype if paged else "float32"))

        num_dummy_tables = 0 if paged and layout.lanes[0].shard == UNSHARDED else 1
        self._lanes = dict(enumerate(layout.lanes, start=num_dummy_tables))
        rows = limits.max_num_seqs + 1
        num_tables = num_dummy_tables + len(self._lanes)
        self._tables = self._bytes.new_empty(
            (rows, num_tables * limits.table_columns), dtype=torch.int32
        )
        self.block_tables = list(self._tables.split(limits.table_columns, 1))
        if num_dummy_tables:
            self.block_tables[0].zero_()
        self._tables[-1].fill_(-1)
        self.tokens_per_entry = [1] * num_dummy_tables + [x.tokens_per_entry for x in layout.lanes]
        self.shards = [UNSHARDED] * num_dummy_tables + [x.shard for x in layout.lanes]
        """Like `tokens_per_entry`, this list has an item for each of `block_tables`."""
        self.has_states = len(paged) < len(specs)
        """Whether the rank has recurrent layers. Their block table is then the last."""
        self._first_state_ends = self._tables.new_zeros(rows)
        """The tokens that a row's first working state has seen. Each later state has one more."""

        layers = {
            index: LayerCache(batch, tuple(self._tensors(specs[index], lane, offset)))
            for batch, lane in self._lanes.items()
            for index, offset in lane.offsets.items()
        }
        self.layers = [layers[index] for index in range(len(specs))]

    def update(self, step: Step) -> None:
        if step.copies:
            for group, sources, targets in self._independent_copies(step.copies):
                self._copy(group, sources, targets)
        if self.has_states and step.admitted:  # -1 marks a column that has no snapshot
            rows = self._device.upload(np.array([each.row for each in step.admitted]))
            self.block_tables[-1].index_fill_(0, rows, -1)
        if step.new_blocks and self._lanes:
            entries = np.frombuffer(step.new_blocks, np.int32).reshape(-1, 3).T.copy()
            if not self._layout.is_flat or len(self.block_tables) > 1:
                entries = self._for_lanes(entries)
            rows, columns, blocks = self._device.upload(entries)
            self._tables[rows, columns] = blocks

    def blocks_of(self, group: int) -> list[Tensor]:
        """Views that together hold all of a group's blocks: [pages, blocks per page, ...]."""
        lanes = [lane for lane in self._lanes.values() if lane.group == group]
        if not self._layout.is_flat:
            return [self._blocks(lane) for lane in lanes]
        views = []
        pages = self._limits.blocks
        for lane in lanes:  # a lane's layers are sorted by size
            for nbytes, run in groupby(lane.offsets, lambda index: self._specs[index].nbytes):
                size = nbytes * self._limits.block_size // lane.shard.size
                layers = list(run)
                shape = (pages, 1, len(layers), size)
                strides = (size, size, aligned(size * pages), 1)
                views.append(
                    _widened(self._bytes.as_strided(shape, strides, lane.offsets[layers[0]]))
                )
        return views

    def paged_slots(self, token_rows: Tensor, positions: Tensor) -> list[Tensor]:
        """For each paged block table, the slot of the entry that each token belongs to.

        The slot is -1 where another rank's shard holds that entry.
        """
        size = self._limits.block_size
        columns = positions // size
        offsets = positions % size
        tables = self.block_tables[: -1 if self.has_states else None]

        def slots_in(table: Tensor, ratio: int, shard: Shard) -> Tensor:
            spacing = ratio * shard.size
            slots = torch.add(
                offsets if spacing == 1 else offsets // spacing,
                table[token_rows, columns],
                alpha=entries_per_block(size, ratio, shard),
            )
            if shard.size > 1:
                slots.masked_fill_(positions // ratio % shard.size != shard.rank, -1)
            return slots

        return [*map(slots_in, tables, self.tokens_per_entry, self.shards)]

    def initial_slots(self, rows: Tensor, computed: Tensor) -> Tensor:
        """The slots that the rows' states are read from. After drafts, only the device knows."""
        working = (computed - self._first_state_ends[rows]).clamp_(0, MAX_STATES - 1)
        return self._state_slots(rows, computed, working).masked_fill_(computed == 0, -1)

    def advance_states(self, token_rows: Tensor, positions: Tensor, working: Tensor) -> Tensor:
        """Return the slot for the state after each token, or -1 where `working` is negative."""
        ends = positions + 1
        self._first_state_ends[token_rows] = ends - working  # the same for all of a row's tokens
        slots = self._state_slots(token_rows, ends, working.clamp(min=0))
        return slots.masked_fill_(working < 0, -1)

    def _state_slots(self, rows: Tensor, tokens: Tensor, working: Tensor) -> Tensor:
        """The state after `tokens` tokens is a snapshot if they end a column that has one."""
        table = self.block_tables[-1]
        size = self._limits.block_size
        snapshots = table[rows, (tokens - 1) // size]
        working_slots = table[:, self._limits.first_state_column :][rows, working]
        return torch.where((tokens % size == 0) & (snapshots >= 0), snapshots, working_slots)

    def _tensors(self, spec: CacheSpec, lane: Lane, offset: int) -> Iterator[Tensor]:
        limits = self._limits
        layout = self._layout
        if isinstance(spec, StateSpec):
            for shape, dtype in spec.tensors:
                size = prod(shape) * ITEM_BYTES[dtype]
                states = self._states(lane)[:, offset : offset + size]
                yield states.view(getattr(torch, dtype)).unflatten(1, shape)
                offset += aligned(size)
            return
        blocks = limits.blocks
        if not layout.is_flat:
            blocks = self._renumber(lane, blocks * self._per_page(lane) - 1) + 1
        entries = self._bytes[offset : offset + blocks * spec.block_bytes(limits.block_size)]
        yield entries.view(getattr(torch, spec.dtype)).view(-1, *spec.shape)

    def _states(self, lane: Lane) -> Tensor:
        """The whole cache viewed as recurrent states: [slots, bytes]."""
        return self._bytes.view(self._limits.blocks * self._per_page(lane), -1)

    def _per_page(self, lane: Lane) -> int:
        return self._limits.groups[lane.group].blocks_per_page

    def _renumber(self, lane: Lane, blocks: _Blocks) -> _Blocks:
        """Convert the scheduler's block ids to indexes into the lane's tensors."""
        if self._layout.is_flat or self._limits.groups[lane.group].recurrent:
            return blocks
        per_page = self._per_page(lane)
        return (
            blocks // per_page * (self._layout.page_bytes // lane.block_bytes) + blocks % per_page
        )

    def _for_lanes(self, entries: NDArray[np.int32]) -> NDArray[np.int32]:
        width = self._limits.table_columns
        parts = []
        for batch, lane in self._lanes.items():
            rows, columns, blocks = entries[:, entries[1] // width == lane.group]
            parts.append([rows, batch * width + columns % width, self._renumber(lane, blocks)])
        return np.concatenate(parts, 1, dtype=np.int32)

    def _independent_copies(self, packed: bytes) -> Iterator[tuple[int, list[int], list[int]]]:
        """Batch the copies of one group, as long as none uses a block that another has written."""
        current = -1
        run: dict[int, int] = {}  # sources by target
        for group, source, target in np.frombuffer(packed, np.int32).reshape(-1, 3).tolist():
            nbytes = (
                len(run) * self._layout.page_bytes // self._limits.groups[group].blocks_per_page
            )
            if run and (group != current or source in run or target in run or nbytes > COPY_BYTES):
                yield current, list(run.values()), list(run)
                run = {}
            current = group
            run[target] = source
        yield current, list(run.values()), list(run)

    def _copy(self, group: int, sources: list[int], targets: list[int]) -> None:
        per_page = self._limits.groups[group].blocks_per_page
        places = self._device.upload(np.array(np.divmod([sources, targets], per_page)))
        (from_page, to_page), (from_place, to_place) = places
        for blocks in self.blocks_of(group):
            blocks[to_page, to_place] = blocks[from_page, from_place]

    def _blocks(self, lane: Lane) -> Tensor:
        pages = self._limits.blocks
        per_page = self._per_page(lane)
        size = lane.block_bytes
        if self._limits.groups[lane.group].recurrent:
            blocks = self._states(lane).view(pages, per_page, -1)
        else:
            blocks = self._bytes.as_strided(
                (pages, per_page, len(lane.offsets), size),
                (self._layout.page_bytes, size, aligned(size * per_page), 1),
                min(lane.offsets.values()),
            )
        return _widened(blocks)


def _widened(blocks: Tensor) -> Tensor:
    """View bytes as int64 where the size allows, since wide elements are copied faster."""
    return blocks if blocks.shape[-1] % 8 else blocks.view(torch.int64)
