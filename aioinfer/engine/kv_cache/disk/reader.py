"""Brings a waiting sequence's blocks from the disk to host memory, where a hit finds them.

A lookup first asks the ranks which of the missing blocks they have files for. The blocks are read
only when the scheduler would otherwise admit the sequence, so that a long queue cannot flush host
memory. Meanwhile the scheduler skips the sequence. A call that the disk does not answer in time
ends every wait, and the disk is then left alone until that call has returned. Each call's work is
therefore bounded, however long or many the prompts are.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import compress, islice

from aioinfer.engine.kv_cache.disk.link import POLL_SECONDS, DiskLink, record_of
from aioinfer.engine.kv_cache.manager import KVCacheManager, PrefixHit, digest_of
from aioinfer.engine.kv_cache.offload import BlockKey, HostBlock
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.errors import UnavailableError
from aioinfer.specs.disk import BlockRun, DiskScope, FindBlocks, ReadBlocks

_MAX_ATTEMPTS = 3  # for a sequence whose blocks leave memory again before it is admitted
_BLOCKS_PER_FIND = 2048
_MAX_READ_SHARE = 0.5  # of host memory, which a round of reads exceeds only for its first sequence
_TOKENS_PER_READ = 1024
_PARALLEL_READS = 4


class _Stage(Enum):
    FINDING = auto()
    FOUND = auto()
    READING = auto()
    DONE = auto()


@dataclass(slots=True, eq=False)
class _Lookup:
    sequence: Sequence
    attempt: int
    stage: _Stage = _Stage.FINDING
    on_disk: set[BlockKey] = field(default_factory=set)
    num_blocks: int = 0
    """The length of the hit that memory and the disk together had."""


@dataclass(slots=True)
class _Query:
    lookup: _Lookup
    group: int
    hashes: list[int]
    """The blocks that the disk has yet to be asked for."""


class DiskReader:
    def __init__(
        self,
        link: DiskLink,
        kv_cache: KVCacheManager,
        stats: Stats,
        timeout: float,
        on_ready: Callable[[], object],
    ) -> None:
        assert kv_cache.pool.host is not None
        self._link = link
        self._kv_cache = kv_cache
        self._host = kv_cache.pool.host
        self._stats = stats
        self._timeout = timeout
        self._on_ready = on_ready
        self._blocks_per_read = max(1, _TOKENS_PER_READ // kv_cache.block_size)
        self._lookups: dict[Sequence, _Lookup] = {}
        self._stages_with_task: set[_Stage] = set()
        self._num_overdue_calls = 0

    # What the scheduler asks.

    def look_up(self, sequence: Sequence, attempt: int = 1) -> _Lookup:
        """Start to find the sequence's blocks. A later choice has its parent's in memory."""
        lookup = self._lookups[sequence] = _Lookup(sequence, attempt, _Stage.DONE)
        is_first_choice = sequence.parent is None or sequence.cached_tokens is not None
        if is_first_choice and sequence.reads_cache and self._kv_cache.max_hit_blocks(sequence):
            self._enter(lookup, _Stage.FINDING)
        return lookup

    def is_pending(self, sequence: Sequence) -> bool:
        """Whether a sequence that is due for admission has to wait. Asking starts the work."""
        lookup = self._lookups.get(sequence) or self.look_up(sequence)
        if lookup.stage is _Stage.FOUND:
            self._enter(lookup, _Stage.READING)
        return lookup.stage is not _Stage.DONE

    def looks_again(self, hit: PrefixHit) -> bool:
        """If the hit has shrunk since its lookup, start another and return True."""
        lookup = self._lookups[hit.sequence]
        if hit.num_blocks >= lookup.num_blocks or lookup.attempt == _MAX_ATTEMPTS:
            return False
        if not self._kv_cache.has_room(hit):  # the hit may shrink again before it is admitted
            return False
        return self.look_up(hit.sequence, lookup.attempt + 1).stage is not _Stage.DONE

    def on_dequeued(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def clear(self) -> None:
        self._lookups.clear()

    # Each stage has one task, which works in rounds.

    def _enter(self, lookup: _Lookup, stage: _Stage) -> None:
        if self._num_overdue_calls or self._link.must_erase:
            lookup.stage = _Stage.DONE
            return
        lookup.stage = stage
        if stage not in self._stages_with_task:
            self._stages_with_task.add(stage)
            self._link.spawn(self._work_off(stage))

    async def _work_off(self, stage: _Stage) -> None:
        do_round = self._find if stage is _Stage.FINDING else self._read
        try:
            while self._in_stage(stage):
                scope = await self._link.scope()
                await do_round(scope, self._in_stage(stage))
                self._on_ready()
        except UnavailableError:  # the ranks are away, and the scheduler will ask again
            for lookup in self._in_stage(stage):
                del self._lookups[lookup.sequence]
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._on_ready)
        except Exception:
            self._end_all_waits()
            raise
        finally:
            self._stages_with_task.remove(stage)

    def _in_stage(self, stage: _Stage) -> list[_Lookup]:
        return [lookup for lookup in self._lookups.values() if lookup.stage is stage]

    def _end_all_waits(self) -> None:
        for lookup in self._lookups.values():
            lookup.stage = _Stage.DONE
        asyncio.get_running_loop().call_soon(self._on_ready)

    async def _run(self, scope: DiskScope, work: FindBlocks | ReadBlocks) -> list[bool]:
        """Return for each block whether all ranks succeeded, or nothing if the disk has failed."""
        is_overdue = False

        def on_timeout() -> None:
            nonlocal is_overdue
            is_overdue = True
            self._num_overdue_calls += 1
            self._link.report(f"no answer within {self._timeout:g} s (--kv-offloading-timeout)")
            self._end_all_waits()

        timer = asyncio.get_running_loop().call_later(self._timeout, on_timeout)
        try:
            flags = await self._link.run(scope, work)
        finally:
            timer.cancel()
            self._num_overdue_calls -= is_overdue
        return [*map(all, zip(*flags, strict=False))]

    # Finding.

    async def _find(self, scope: DiskScope, lookups: list[_Lookup]) -> None:
        """Full attention's blocks come first, since no other block helps beyond their end."""
        hits: dict[_Lookup, PrefixHit] = {}
        num_blocks = 0
        for lookup in lookups:
            num_blocks += self._kv_cache.max_hit_blocks(lookup.sequence)
            if hits and num_blocks > _BLOCKS_PER_FIND:
                break
            hits[lookup] = self._kv_cache.find_hit(lookup.sequence)
        await self._ask(scope, [self._prefix_query(*each) for each in hits.items()], True)
        queries = [query for each in hits.items() for query in self._end_queries(*each)]
        await self._ask(scope, queries, False)
        for lookup, hit in hits.items():
            if lookup.stage is _Stage.FINDING:
                plan = self._plan(lookup) if lookup.on_disk else hit
                lookup.num_blocks = plan.num_blocks
                lookup.stage = _Stage.FOUND if plan.num_blocks > hit.num_blocks else _Stage.DONE

    def _prefix_query(self, lookup: _Lookup, hit: PrefixHit) -> _Query:
        end = self._kv_cache.max_hit_blocks(hit.sequence) if hit.tables[0].needs_whole_prefix else 0
        return self._query(lookup, 0, range(hit.branch_point, end))

    def _end_queries(self, lookup: _Lookup, hit: PrefixHit) -> list[_Query]:
        """Ask for each window and snapshot that a hit longer than memory's could end with."""
        groups = [group for group, table in enumerate(hit.tables) if not table.needs_whole_prefix]
        if not groups or lookup.stage is not _Stage.FINDING:
            return []
        end = self._kv_cache.max_hit_blocks(hit.sequence)
        if hit.tables[0].needs_whole_prefix:
            end = (self._plan(lookup) if lookup.on_disk else hit).branch_point
        if end <= hit.num_blocks:
            return []
        starts = {group: hit.num_blocks - hit.tables[group].reach for group in groups}
        return [self._query(lookup, group, range(max(0, starts[group]), end)) for group in groups]

    def _query(self, lookup: _Lookup, group: int, columns: range) -> _Query:
        if columns:
            self._kv_cache.block_hash(lookup.sequence, columns[-1])
        hashes = lookup.sequence.block_hashes[columns.start : columns.stop]
        in_memory = partial(self._kv_cache.pool.cached, group, 0)
        return _Query(lookup, group, [hash for hash in hashes if not in_memory(hash)])

    async def _ask(self, scope: DiskScope, queries: list[_Query], stops_at_miss: bool) -> None:
        """A long query takes several calls."""
        while queries := [x for x in queries if x.hashes and x.lookup.stage is _Stage.FINDING]:
            parts = [query.hashes[:_BLOCKS_PER_FIND] for query in queries]
            runs = [
                BlockRun(query.group, b"".join(map(digest_of, part)), stops_at_miss)
                for query, part in zip(queries, parts, strict=True)
            ]
            flags = iter(await self._run(scope, FindBlocks(runs)))
            for query, part in zip(queries, parts, strict=True):
                found = list(compress(part, list(islice(flags, len(part)))))
                query.lookup.on_disk.update((query.group, hash) for hash in found)
                has_ended = stops_at_miss and len(found) < len(part)
                query.hashes = [] if has_ended else query.hashes[len(part) :]

    def _plan(self, lookup: _Lookup) -> PrefixHit:
        return self._kv_cache.find_hit(lookup.sequence, lookup.on_disk)

    # Reading.

    async def _read(self, scope: DiskScope, lookups: list[_Lookup]) -> None:
        """Sequences that do not fit in this round wait until the scheduler asks again."""
        pinned: dict[BlockKey, HostBlock] = {}
        new: list[HostBlock] = []
        taken: list[_Lookup] = []
        share = 0.0
        for lookup in lookups:
            keys = self._keys_to_pin(self._plan(lookup), pinned) if share < _MAX_READ_SHARE else []
            share += sum(self._host.share_of(group) for group, _ in keys)
            if taken and share >= _MAX_READ_SHARE:
                lookup.stage = _Stage.FOUND
            else:
                taken.append(lookup)
                new += self._pin(keys, pinned)
        try:
            await self._link.wait_for_transfer(max((x.transfer_id for x in new), default=0))
            await self._read_blocks(scope, new, taken)
        finally:
            for block in new:
                if block.hash is not None and self._host.get(block.group, block.hash) is not block:
                    self._host.discard(block)
            self._host.unpin(pinned.values())
        for lookup in taken:
            lookup.stage = _Stage.DONE

    def _keys_to_pin(self, plan: PrefixHit, pinned: dict[BlockKey, HostBlock]) -> list[BlockKey]:
        """The plan's blocks that the device lacks. Snapshots and windows come first."""
        blocks = (block for table in reversed(plan.tables) for block in table.blocks.values())
        keys = ((x.group, x.hash) for x in blocks if x.id < 0 and x.hash is not None)
        return [key for key in keys if key not in pinned]

    def _pin(self, keys: list[BlockKey], pinned: dict[BlockKey, HostBlock]) -> list[HostBlock]:
        """Pin the blocks that host memory has, and return new ones for as many others as fit."""
        for key in keys:
            if (block := self._host.get(*key)) is not None:
                self._host.pin(block)
                self._host.touch(block, is_protected=True)
                pinned[key] = block
        new = []
        for key in keys:
            if key not in pinned:
                if (block := self._host.allocate(*key, is_protected=True)) is None:
                    break
                pinned[key] = block
                new.append(block)
        return new

    async def _read_blocks(
        self, scope: DiskScope, blocks: list[HostBlock], lookups: list[_Lookup]
    ) -> None:
        """Each batch is a call, and so has a thread on every rank."""
        size = self._blocks_per_read
        batches = (blocks[start : start + size] for start in range(0, len(blocks), size))
        while (wave := list(islice(batches, _PARALLEL_READS))) and any(
            each.stage is _Stage.READING and self._lookups.get(each.sequence) is each
            for each in lookups
        ):
            reads = (self._read_batch(scope, batch) for batch in wave)
            # The memory stays pinned until every read has ended, also if one of them has failed.
            for error in filter(None, await asyncio.gather(*reads, return_exceptions=True)):
                raise error

    async def _read_batch(self, scope: DiskScope, batch: list[HostBlock]) -> None:
        batch = [block for block in batch if block.hash is not None]
        flags = await self._run(scope, ReadBlocks([*map(record_of, batch)]))
        for block in compress(batch, flags):
            self._host.publish(block)
            self._stats.disk_read_blocks += 1
