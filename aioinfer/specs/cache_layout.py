"""Sorts the layers' caches into KV cache groups, and lays the groups out in pages.

The scheduler numbers a group's blocks by page, and every rank has the same number of pages. A
page's size, and the place of each layer in it, depend on the layers and heads that the rank holds.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import lcm, prod

from msgspec.structs import replace

from aioinfer.base.units import ITEM_BYTES
from aioinfer.specs.cache import CacheSpec, PagedSpec, entries_per_block
from aioinfer.specs.messages import CacheGroup, Limits
from aioinfer.specs.parallel import UNSHARDED, Shard

_ALIGNMENT = 16  # bytes: kernels are compiled for tensors that start at multiples of it
_MAX_PADDING = 0.05  # the share of a page that any group may leave unused
_MAX_SLOTS = 2**31 - 1


def group_caches(ranks: Sequence[Sequence[CacheSpec]], limits: Limits) -> Limits:
    """Make the groups from every rank's specs: full attention, each window size, and recurrent."""
    kinds = {_kind(spec, limits.max_length) for specs in ranks for spec in specs}
    order = sorted(kinds, key=lambda kind: (kind.recurrent, kind.encoder_tokens, kind.window or 0))
    return _with_groups(ranks, limits, order) if kinds else limits


def size_cache(
    ranks: Sequence[Sequence[CacheSpec]], limits: Limits, pages_of: Callable[[Limits], int]
) -> Limits:
    """Set the number of pages to what `pages_of` returns, and lower `max_length` to what fits."""

    def sized(limits: Limits) -> Limits:
        limits = replace(limits, blocks=pages_of(limits))
        lengths = range(1, limits.max_length + 1)
        longest = bisect_right(lengths, limits.blocks, key=lambda n: pages_needed(limits, n))
        return replace(limits, max_length=longest)

    grouped = sized(limits)
    if grouped.max_length == limits.max_length or not any(x.window for x in limits.groups):
        return grouped
    # A cache that is hardly larger than the window loses more to padding than it gains by freeing.
    unwindowed = [CacheGroup(), *(group for group in limits.groups if group.recurrent)]
    whole = sized(_with_groups(ranks, limits, unwindowed))
    return whole if whole.max_length > grouped.max_length else grouped


def pages_needed(limits: Limits, tokens: int) -> int:
    """The most pages that a sequence of that length holds at once."""
    return sum(
        -(-limits.peak_blocks(index, tokens) // group.blocks_per_page)
        for index, group in enumerate(limits.groups)
    )


def lone_blocks(limits: Limits, tokens: int) -> Iterator[tuple[int, int, int]]:
    """`Step.new_blocks` for a sequence in row 0 that has the whole cache, without a scheduler."""
    page = 0
    for index, group in enumerate(limits.groups):
        first = page * group.blocks_per_page
        count = limits.peak_blocks(index, tokens)
        columns = range(-(-(group.encoder_tokens or tokens) // limits.block_size))
        for column in [limits.first_state_column] if group.recurrent else columns:
            yield 0, index * limits.table_columns + column, first + column % count
        page += -(-count // group.blocks_per_page)


@dataclass
class Lane:
    """The layers of one group whose blocks are alike, and which so share a block table.

    A layer's tensor is a view that starts at the layer's part of the first page and runs through
    all other pages. Block numbers in that view therefore jump from page to page, by a stride that
    depends on the block's size. Each lane has its own `Batch` of attention metadata.
    """

    group: int
    block_bytes: int
    """The size of one layer's block, or of all layers' recurrent states together."""
    tokens_per_entry: int = 1
    shard: Shard = UNSHARDED
    offsets: dict[int, int] = field(default_factory=dict)
    """Each layer's byte offset in a page or in a state, by the index of the layer's spec."""


class CacheLayout:
    """Where each layer's cache lies in one rank's memory.

    With a single paged group and no compressed cache, the layout is flat: each layer is contiguous,
    and there is one lane for the sharded layers and one for the others.
    """

    def __init__(self, specs: Sequence[CacheSpec], limits: Limits) -> None:
        groups = limits.groups
        recurrent = _recurrent_group(groups)
        is_compressed = any(_tokens_per_entry(spec) > 1 for spec in specs)
        self.is_flat = len(groups) == 1 and recurrent is None and not is_compressed
        lanes: dict[tuple[int, int, Shard, int], Lane] = {}
        used = [0] * len(groups)
        # Sorted, so that a lane's layers are evenly spaced.
        for index, spec in sorted(
            enumerate(specs),
            key=lambda each: (_tokens_per_entry(each[1]), _shard(each[1]), each[1].nbytes),
        ):
            group = _group_of(spec, groups)
            size = _block_bytes(spec, limits)
            is_paged = isinstance(spec, PagedSpec)
            entries = _tokens_per_entry(spec), _shard(spec)
            key = (group, *entries, size if is_paged and not self.is_flat else 0)
            lane = lanes.setdefault(key, Lane(group, size, *entries))
            lane.offsets[index] = used[group]
            if not is_paged:
                lane.block_bytes = used[group] = used[group] + size
            elif self.is_flat:
                used[group] += aligned(size * limits.blocks)
            else:
                used[group] += aligned(size * groups[group].blocks_per_page)
        self.lanes = [lanes[key] for key in sorted(lanes)]

        self.max_pages = _MAX_SLOTS // limits.block_size
        if self.is_flat:
            self.page_bytes = sum(_block_bytes(spec, limits) for spec in specs)
            self.nbytes = used[0]
            return
        states = 1
        if recurrent is not None:
            states = groups[recurrent].blocks_per_page
            used[recurrent] *= states
        paged = [lane for lane in self.lanes if lane.group != recurrent]
        unit = lcm(_ALIGNMENT * states, *(lane.block_bytes for lane in paged))
        self.page_bytes = aligned(max(used), unit)
        self.nbytes = self.page_bytes * limits.blocks
        slots_per_page = [
            (self.page_bytes // lane.block_bytes)
            * entries_per_block(limits.block_size, lane.tokens_per_entry, lane.shard)
            for lane in paged
        ]
        self.max_pages = _MAX_SLOTS // max(slots_per_page, default=limits.block_size)

    def pages_in(self, nbytes: int) -> int:
        pages = max(nbytes, 0) // self.page_bytes if self.page_bytes else self.max_pages
        return min(pages, self.max_pages)


def aligned(nbytes: int, unit: int = _ALIGNMENT) -> int:
    return -(-nbytes // unit) * unit


def _kind(spec: CacheSpec, max_length: int) -> CacheGroup:
    if not isinstance(spec, PagedSpec):
        return CacheGroup(recurrent=True)
    window = spec.window if (spec.window or max_length) < max_length else None
    return CacheGroup(window=window, encoder_tokens=spec.encoder_tokens)


def _group_of(spec: CacheSpec, groups: Sequence[CacheGroup]) -> int:
    """A sliding-window layer whose window has no group is cached as full attention."""
    kinds = [replace(group, blocks_per_page=1) for group in groups]
    if not isinstance(spec, PagedSpec):
        return kinds.index(CacheGroup(recurrent=True))
    own = CacheGroup(window=spec.window, encoder_tokens=spec.encoder_tokens)
    return kinds.index(own if own in kinds else CacheGroup())


def _recurrent_group(groups: Sequence[CacheGroup]) -> int | None:
    return next((index for index, group in enumerate(groups) if group.recurrent), None)


def _tokens_per_entry(spec: CacheSpec) -> int:
    return spec.tokens_per_entry if isinstance(spec, PagedSpec) else 1


def _shard(spec: CacheSpec) -> Shard:
    return spec.shard if isinstance(spec, PagedSpec) else UNSHARDED


def _block_bytes(spec: CacheSpec, limits: Limits) -> int:
    if isinstance(spec, PagedSpec):
        return spec.block_bytes(limits.block_size)
    return sum(aligned(prod(shape) * ITEM_BYTES[dtype]) for shape, dtype in spec.tensors)


def _with_groups(
    ranks: Sequence[Sequence[CacheSpec]], limits: Limits, groups: Sequence[CacheGroup]
) -> Limits:
    """Size a page as the fewest of the largest blocks that every other group can nearly fill."""
    sizes = [
        max(
            sum(_block_bytes(spec, limits) for spec in specs if _group_of(spec, groups) == group)
            for specs in ranks
        )
        for group in range(len(groups))
    ]
    page = max(sizes)
    while any(page % size > _MAX_PADDING * page for size in sizes):
        page += max(sizes)
    sized = (
        replace(x, blocks_per_page=page // size) for x, size in zip(groups, sizes, strict=True)
    )
    return replace(limits, groups=tuple(sized))
