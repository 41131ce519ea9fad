"""A pooling request in progress: embeddings, classification or scoring."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from aioinfer.engine.generation import aborted
from aioinfer.engine.request import PoolingRequest
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.errors import AioinferError


class PoolingJob:
    def __init__(
        self, request: PoolingRequest, sequences: list[Sequence], scheduler: Scheduler, stats: Stats
    ) -> None:
        self.request = request
        self._sequences = sequences
        self._scheduler = scheduler
        self._stats = stats
        self._num_unfinished = len(sequences)
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for sequence in sequences:
            sequence.on_tokens = self._on_vector
            sequence.on_failure = self.fail
            scheduler.add(sequence)

    async def vectors(self) -> NDArray[np.float32]:
        """Return float32 [prompts, size]. Cancelling the call aborts the unfinished sequences."""
        try:
            await self._done
            joined = b"".join(sequence.vector for sequence in self._sequences)
            return np.frombuffer(joined, np.float32).reshape(len(self._sequences), -1)
        finally:
            self._abort()

    @property
    def is_unfinished(self) -> bool:
        return not self._done.done()

    def abort(self) -> None:
        self.fail(aborted())

    def fail(self, error: AioinferError) -> None:
        if not self._done.done():
            self._done.set_exception(error)
            self._abort()

    def _on_vector(self, sequence: Sequence) -> None:
        self._stats.count_end(sequence, "stop", 0)
        self._num_unfinished -= 1
        if not self._num_unfinished and not self._done.done():
            self._done.set_result(None)

    def _abort(self) -> None:
        sequences, self._sequences = self._sequences, []  # breaks a reference cycle
        for sequence in sequences:
            if sequence.finish_reason is None:
                self._scheduler.finish(sequence, "abort")
                self._stats.count_end(sequence, "abort", 0)
