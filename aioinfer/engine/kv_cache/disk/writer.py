"""Saves blocks from host memory to the disk, soon after their sequences have released them.

One batch is written at a time, and only that batch is pinned. So a slow disk holds up nothing, and
merely misses the blocks that leave both memories before their turn.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sized
from contextlib import suppress

from aioinfer.engine.kv_cache.disk.link import POLL_SECONDS, DiskLink, record_of
from aioinfer.engine.kv_cache.manager import KVCacheManager, digest_of
from aioinfer.engine.kv_cache.offload import HostBlock
from aioinfer.engine.kv_cache.pool import ON_HOST
from aioinfer.engine.stats import Stats
from aioinfer.errors import UnavailableError
from aioinfer.specs.disk import BlockRun, SaveBlocks

_DELAY = 0.1  # seconds in which blocks gather, since each batch costs a transaction
_URGENT_SHARE = 0.125  # of host memory. So many blocks wait for no others
_MAX_BATCH_BLOCKS = 256
_MAX_BATCH_SHARE = 0.25  # of host memory


class DiskWriter:
    def __init__(
        self, link: DiskLink, kv_cache: KVCacheManager, stats: Stats, steps_in_flight: Sized
    ) -> None:
        assert kv_cache.pool.host is not None
        self._link = link
        self._kv_cache = kv_cache
        self._pool = kv_cache.pool
        self._host = kv_cache.pool.host
        self._stats = stats
        self._steps_in_flight = steps_in_flight
        self._task: asyncio.Task[None] | None = None
        self._num_flushes = 0
        self._is_urgent = asyncio.Event()
        self._num_urgent_blocks = _URGENT_SHARE * self._host.pages

    def wake(self) -> None:
        """Start to write, if there is anything to write."""
        if len(self._pool.stores) + len(self._host.unsaved) >= self._num_urgent_blocks:
            self._is_urgent.set()
        if self._has_work and (self._task is None or self._task.done()):
            self._task = self._link.spawn(self._run())

    async def flush(self, seconds: float) -> bool:
        """Save all that has been released, and return whether so many seconds were enough."""
        self.wake()
        if self._task is None:
            return True
        self._num_flushes += 1
        self._is_urgent.set()
        try:
            await asyncio.wait([self._task], timeout=seconds)
        finally:
            self._num_flushes -= 1
        return self._task.done()

    @property
    def _has_work(self) -> bool:
        host = self._host
        return bool(self._pool.stores or host.unsaved or host.overflow or self._link.must_erase)

    async def _run(self) -> None:
        while self._has_work:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if self._num_flushes else _DELAY):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            with suppress(UnavailableError):  # the blocks are lost, and later ones may follow
                if self._link.must_erase:
                    await self._link.erase()
                    if self._link.must_erase and self._num_flushes:
                        return  # a disk that has failed must not hold up a stop
                await self._catch_up()

    async def _catch_up(self) -> None:
        await self._save_ready()
        if not self._host.unsaved:
            self._retry_overflow()
        # An idle engine has no step that would carry the last sequence's blocks to the host.
        transfers = None
        if self._pool.stores and not (self._steps_in_flight or self._pool.moves):
            transfers = self._pool.end_step()
            self._stats.count_transfers(transfers)
        is_told_by_results = self._steps_in_flight and self._link.has_one_rank
        if transfers or (self._host.unsaved and not is_told_by_results):
            await self._link.transfer(transfers)
            await self._save_ready()

    async def _save_ready(self) -> None:
        """Save the most recent blocks first. A sequence's are then saved from its start on."""
        # A step in flight may yet turn out to have put NaN into the blocks that it stores.
        oldest_step = self._pool.step - len(self._steps_in_flight)
        last_id = min(self._link.finished_transfer_id, 2 * oldest_step - 1)
        blocks = [block for block in self._host.unsaved if block.stored_by <= last_id]
        while blocks and not self._link.must_erase:
            scope = await self._link.scope()
            batch = self._take_batch(blocks)
            try:
                work = SaveBlocks([*map(record_of, batch)], self._take_demoted())
                flags = await self._link.run(scope, work)
                self._stats.disk_written_blocks += max(map(sum, flags))
            finally:
                self._host.unpin(batch)

    def _take_batch(self, blocks: list[HostBlock]) -> list[HostBlock]:
        host = self._host
        batch: list[HostBlock] = []
        share = 0.0
        while blocks and len(batch) < _MAX_BATCH_BLOCKS and share < _MAX_BATCH_SHARE:
            block = blocks.pop()
            host.mark_saved(block)
            if block.hash is not None and self._kv_cache.is_current(block.hash):
                host.pin(block)
                batch.append(block)
                share += host.share_of(block.group)
        return batch

    def _take_demoted(self) -> list[BlockRun]:
        digests = defaultdict(list)
        for group, hash in self._host.demoted:
            digests[group].append(digest_of(hash))
        self._host.demoted.clear()
        return [BlockRun(group, b"".join(each)) for group, each in digests.items()]

    def _retry_overflow(self) -> None:
        """Copy again from the device what host memory lost before the disk had it."""
        host = self._host
        share = 0.0
        while host.overflow and share < 2 * _MAX_BATCH_SHARE:
            group, hash = host.overflow.popleft()
            block = self._pool.cached(group, 0, hash)
            if block is not None and block.id != ON_HOST:
                self._pool.offload(block)
                share += host.share_of(group)
