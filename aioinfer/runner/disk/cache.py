"""Moves one rank's blocks between its host memory and their files, on threads beside the steps."""

import random
import time
import weakref
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import takewhile

from aioinfer.base.units import GIB
from aioinfer.checkpoint.files import one_line
from aioinfer.config.model import ModelConfig
from aioinfer.runner.disk.folder import BUCKETS, CHECKSUM_BYTES, Folder, open_folder
from aioinfer.runner.disk.identity import identify_rank
from aioinfer.runner.disk.index import Entry, open_index
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.specs.cache_layout import aligned
from aioinfer.specs.disk import (
    DIGEST_BYTES,
    BlockRun,
    DiskResult,
    DiskScope,
    DiskWork,
    EraseBlocks,
    FindBlocks,
    ReadBlocks,
    Record,
    SaveBlocks,
)

_FILE_UNIT = 4096  # bytes in which file systems allocate
_ROW_BYTES = 256  # an allowance for a record's part of the index and of its subfolder
_SWEEP_SECONDS = 10  # a sweep's cost grows with the folder, so not every save has one


class DiskCache:
    """No file stays open between two calls, so the folder may vanish or be replaced at any time."""

    def __init__(self, config: ModelConfig, rank: int) -> None:
        self._config = config
        self._rank = rank
        # A sleep frees the host's memory, so only a running call may keep it.
        self._hosts: weakref.WeakValueDictionary[int, HostCache] = weakref.WeakValueDictionary()
        self._next_sweep = 0.0

    def open(self, runner: ModelRunner, generation: int, on_progress: Callable[[], None]) -> bytes:
        """Begin a generation, and return the rank's digest. This runs on the device's thread."""
        assert runner.host_cache is not None
        self._hosts = weakref.WeakValueDictionary({generation: runner.host_cache})
        return identify_rank(runner.model, runner.device, runner.host_cache.layout, on_progress)

    def run(self, scope: DiskScope, work: DiskWork) -> DiskResult:
        config = self._config
        assert config.kv_offloading_dir is not None
        try:
            with open_folder(config.kv_offloading_dir) as folder:
                if isinstance(work, EraseBlocks):
                    return _erase(folder, scope.namespace)
                if (host := self._hosts.get(scope.generation)) is None:
                    return DiskResult(is_stale=True)
                records = _Records(folder, host, scope.namespace, self._rank)
                match work:
                    case FindBlocks():
                        return DiskResult(b"".join(map(records.find, work.runs)))
                    case ReadBlocks():
                        return DiskResult(bytes(map(records.read, work.records)))
                    case SaveBlocks():
                        self._sweep_if_due(folder)
                        return records.save(work, int(config.kv_offloading_dir_size * GIB))
        except Exception as error:  # nothing that the folder holds or does may end the server
            cause = error.strerror if isinstance(error, OSError) else None
            return DiskResult(problem=cause or one_line(error))

    def _sweep_if_due(self, folder: Folder) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            with open_index(folder) as index:
                index.sweep([random.choice(BUCKETS)])


class _Records:
    """One rank's records of one namespace.

    A pipeline stage may have no layer of a group. The group's blocks are then empty, and count as
    found and read.
    """

    def __init__(self, folder: Folder, host: HostCache, namespace: bytes, rank: int) -> None:
        self._folder = folder
        self._host = host
        self._namespace = namespace
        self._prefix = namespace + rank.to_bytes(4)

    def find(self, run: BlockRun) -> bytes:
        nbytes = self._host.block_bytes[run.group]
        found = (not nbytes or self._folder.has(name, nbytes) for name in self._names(run))
        flags = bytes(takewhile(bool, found) if run.stops_at_miss else found)
        return flags.ljust(len(run.digests) // DIGEST_BYTES, b"\0")

    def read(self, record: Record) -> bool:
        memory = self._host.memory_of(record.group, record.host_id)
        return not memory or self._folder.read(self._name(record.group, record.digest), memory)

    def save(self, work: SaveBlocks, max_bytes: int) -> DiskResult:
        folder = self._folder
        sizes = self._host.block_bytes
        records = {self._name(each.group, each.digest): each for each in work.records}
        entries = [
            Entry(name, _room_for(sizes[each.group]), each.used_at, each.is_protected)
            for name, each in records.items()
            if sizes[each.group]
        ]
        demoted = [name for run in work.demoted for name in self._names(run)]
        written: set[str] = set()
        with open_index(folder) as index:
            listed = index.add(self._namespace, entries, demoted, max_bytes)
            for name, record in records.items():
                if name in listed and not folder.has(name, sizes[record.group]):
                    folder.write(name, self._host.memory_of(record.group, record.host_id))
                    written.add(name)
            index.delete_unlisted(written)
            return DiskResult(bytes(x in written for x in records), folder_bytes=index.nbytes)

    def _names(self, run: BlockRun) -> Iterator[str]:
        for start in range(0, len(run.digests), DIGEST_BYTES):
            yield self._name(run.group, run.digests[start : start + DIGEST_BYTES])

    def _name(self, group: int, digest: bytes) -> str:
        content = self._prefix + group.to_bytes(4) + digest
        return blake2b(content, digest_size=DIGEST_BYTES).hexdigest()


def _erase(folder: Folder, namespace: bytes) -> DiskResult:
    with open_index(folder) as index:
        index.erase(namespace)
        return DiskResult(bytes([True]), folder_bytes=index.nbytes)


def _room_for(block_bytes: int) -> int:
    return aligned(CHECKSUM_BYTES + block_bytes, _FILE_UNIT) + _ROW_BYTES
