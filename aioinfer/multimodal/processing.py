"""Caches processed media, since an agent resends all its screenshots, or its video, every turn."""

from collections import OrderedDict
from hashlib import sha256

from aioinfer.multimodal.recipes import Job, Processed, Recipe

MAX_CACHED_BYTES = 256 << 20


class ProcessorCache:
    """An LRU cache, by the client's cache scope, the recipe's settings and the file's content."""

    def __init__(self) -> None:
        self._cache: OrderedDict[tuple[str, bytes, bytes], Processed] = OrderedDict()
        self._cached_bytes = 0

    async def process(self, data: bytes, recipe: Recipe, job: Job) -> Processed:
        key = job.scope, recipe.digest, (await job.threads.run(len(data), sha256, data)).digest()
        if (processed := self._cache.get(key)) is None:
            processed = await recipe.process(data, job)
        if processed.nbytes > MAX_CACHED_BYTES:  # it would evict all others, and then itself
            return processed
        if key not in self._cache:
            self._cache[key] = processed
            self._cached_bytes += processed.nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > MAX_CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return processed
