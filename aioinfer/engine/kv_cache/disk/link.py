"""What the disk tier's reader and writer share: the namespace, and the calls to the ranks."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from hashlib import blake2b
from importlib.metadata import version
from typing import Any

import msgspec

from aioinfer.config.model import ModelConfig
from aioinfer.engine.kv_cache.manager import digest_of
from aioinfer.engine.kv_cache.offload import HostBlock
from aioinfer.engine.stats import Stats
from aioinfer.errors import AioinferError, UnavailableError
from aioinfer.specs.disk import DIGEST_BYTES, DiskRanks, DiskScope, DiskWork, EraseBlocks, Record
from aioinfer.specs.messages import Transfers
from aioinfer.version import __version__

log = logging.getLogger(__name__)

NUMERICS_VERSION = 1
"""Raise this if a block's bytes or a record's format change between two releases. A release's own
version is part of the namespace already."""
POLL_SECONDS = 0.005

_NUMERIC_SETTINGS = """
    dtype kv_cache_dtype quantization model_impl kernels attention_backend batch_invariant
    block_size tensor_parallel_size pipeline_parallel_size decode_context_parallel_size"""
_NUMERIC_LIBRARIES = ("torch", "transformers")  # transformers' own layers run the media encoders


class DiskLink:
    """A method that calls the ranks raises `UnavailableError` if they are asleep or restarting."""

    def __init__(
        self, config: ModelConfig, encoded_spec: bytes, ranks: DiskRanks, stats: Stats
    ) -> None:
        self.finished_transfer_id = 0
        """All transfers up to this id have finished on every rank."""
        self.has_one_rank = config.world_size == 1
        self.must_erase = False
        """The model's records are to be deleted, and may not be read meanwhile."""
        settings = [getattr(config, name) for name in _NUMERIC_SETTINGS.split()]
        versions = [NUMERICS_VERSION, __version__, *map(version, _NUMERIC_LIBRARIES)]
        self._model = versions, encoded_spec, settings
        self._ranks = ranks
        self._stats = stats
        self._generation = 0
        self._latest_scope: DiskScope | None = None
        self._opening = asyncio.Lock()
        self._problems: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    async def scope(self) -> DiskScope:
        """Return the present scope. The first call of a generation has the weights hashed."""
        generation = self._generation
        async with self._opening:
            if self._scope is None and generation == self._generation:
                if None in (digests := await self._ranks.open(generation)):
                    raise UnavailableError("The model is asleep.")
                content = msgspec.msgpack.encode([self._model, digests])
                namespace = blake2b(content, digest_size=DIGEST_BYTES).digest()
                self._latest_scope = DiskScope(namespace, generation)
        if (scope := self._scope) is None:  # hashing again now could see half of an update
            raise UnavailableError("The weights or the ranks have changed.")
        return scope

    @property
    def _scope(self) -> DiskScope | None:
        scope = self._latest_scope
        return scope if scope and scope.generation == self._generation else None

    def end_generation(self) -> None:
        self._generation += 1

    async def erase(self) -> None:
        """Delete the records of the weights that served last, and of an update's since then."""
        scope = self._latest_scope or await self.scope()
        if not all(await self.run(scope, EraseBlocks())):
            return
        with suppress(UnavailableError):  # the ranks are asleep
            scope_now = await self.scope()
            is_updated = scope_now.namespace != scope.namespace
            if is_updated and not all(await self.run(scope_now, EraseBlocks())):
                return
        self.must_erase = False

    async def run(self, scope: DiskScope, work: DiskWork) -> list[bytes]:
        """Return each rank's flags, which are empty if its disk has failed."""
        results = await self._ranks.run(scope, work)
        if any(result.is_stale for result in results):
            raise UnavailableError("The ranks have replaced their host memory.")
        if problem := next((result.problem for result in results if result.problem), None):
            self.report(problem)
        if sizes := [each.folder_bytes for each in results if each.folder_bytes is not None]:
            self._stats.disk_bytes = max(sizes)
        return [result.flags for result in results]

    async def transfer(self, transfers: Transfers | None) -> None:
        finished = await self._ranks.transfer(transfers)
        self.finished_transfer_id = max(self.finished_transfer_id, min(finished))

    def on_result(self, finished_transfer_id: int) -> None:
        """A step's result speaks only for the rank that reports it."""
        if self.has_one_rank:
            self.finished_transfer_id = max(self.finished_transfer_id, finished_transfer_id)

    async def wait_for_transfer(self, transfer_id: int) -> None:
        """Wait until no rank's device still copies to or from the memory of that transfer."""
        while self.finished_transfer_id < transfer_id:
            await self.transfer(None)
            if self.finished_transfer_id < transfer_id:
                await asyncio.sleep(POLL_SECONDS)

    def report(self, problem: str) -> None:
        """Count a failure of the disk, and log the first of each kind."""
        self._stats.disk_errors += 1
        if problem not in self._problems:
            self._problems.add(problem)
            log.warning("--kv-offloading-dir: %s. Prompts are computed instead.", problem)

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self._is_closed:  # requests that the shutdown ends still release their blocks
            task.cancel()
        return task

    def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, AioinferError):
            log.error("Unforeseen error in the KV cache's disk tier", exc_info=error)


def record_of(block: HostBlock) -> Record:
    assert block.hash is not None
    return Record(block.group, digest_of(block.hash), block.id, block.used_at, block.is_protected)
