"""The question that the scheduler asks before each prefill chunk: how many tokens are ready?

A chunk may depend on inputs that arrive beside the steps. The `EncoderCache` answers for image
features, and `BlockLoads` for KV blocks that come back from host memory.
"""

from typing import Protocol

from aioinfer.engine.kv_cache.pool import BlockPool
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.step_builder import StepBuilder


class PrefillInput(Protocol):
    def num_ready_tokens(self, step: StepBuilder, sequence: Sequence, num_tokens: int) -> int:
        """How many of the sequence's next `num_tokens` tokens can be computed in this step."""

    def on_scheduled(self, sequence: Sequence, num_tokens: int) -> None:
        """The step computes `num_tokens` tokens, from `sequence.num_computed_tokens` on."""


class BlockLoads:
    """Tracks which loads of offloaded blocks have finished."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.finished_transfer_id = 0

    def num_ready_tokens(self, step: StepBuilder, sequence: Sequence, num_tokens: int) -> int:
        """A step waits on the device for a load only if that delays no decode."""
        is_loading = sequence.pending_transfer_id > self.finished_transfer_id
        return 0 if is_loading and step.num_decodes else num_tokens

    def on_scheduled(self, sequence: Sequence, num_tokens: int) -> None:
        # Even a finished load is waited for, since other ranks may lag behind the one that reports.
        self._pool.wait_for_transfer(sequence.pending_transfer_id)
        sequence.pending_transfer_id = 0
