"""The prefix cache's third tier: files that outlive the process, and that servers share.

The engine keeps no list of what the disk holds, so a start costs the same however many records
there are. The ranks do all the I/O, between their host memory and their own files, on threads
beside the steps. No step waits for the disk, and every failure means "compute it again".

    link.py    the namespace, and the calls to the ranks
    reader.py  looks a waiting prompt up, and reads its blocks into host memory
    writer.py  saves the blocks that have reached host memory
"""

from collections.abc import Callable, Sized

from aioinfer.config.model import ModelConfig
from aioinfer.engine.kv_cache.disk.link import DiskLink
from aioinfer.engine.kv_cache.disk.reader import DiskReader
from aioinfer.engine.kv_cache.disk.writer import DiskWriter
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.stats import Stats
from aioinfer.specs.disk import DiskRanks


class DiskTier:
    def __init__(
        self,
        config: ModelConfig,
        encoded_spec: bytes,
        ranks: DiskRanks,
        kv_cache: KVCacheManager,
        stats: Stats,
        steps_in_flight: Sized,
        on_ready: Callable[[], object],
    ) -> None:
        """`on_ready` is called when a sequence no longer waits for the disk."""
        self._pool = kv_cache.pool
        self._link = link = DiskLink(config, encoded_spec, ranks, stats)
        self.writer = DiskWriter(link, kv_cache, stats, steps_in_flight)
        self.reader = DiskReader(link, kv_cache, stats, config.kv_offloading_timeout, on_ready)
        link.spawn(link.scope())  # the ranks hash their weights while the start goes on

    def on_result(self, finished_transfer_id: int) -> None:
        self._link.on_result(finished_transfer_id)
        self.writer.wake()

    def on_reset(self) -> None:
        """A user has reset the prefix cache, so the model's records are deleted."""
        self._link.must_erase = True
        self.reader.clear()
        self.writer.wake()

    def on_new_weights(self) -> None:
        self._link.end_generation()
        self.reader.clear()

    def on_restart(self) -> None:
        """The ranks have lost their host memory, and with it all transfers."""
        self._link.finished_transfer_id = 2 * self._pool.step - 1
        self.on_new_weights()

    def close(self) -> None:
        self._link.close()
