"""Finds the request that is to blame for a fault, by running each candidate apart from the others.

When a rank fails, `blame` decides which sequences become suspects. Suspects take turns to have the
batch to themselves, so a suspect that is running when a rank fails again is the culprit.

When a sequence computes NaN or infinity, the cause may be a shared block or a wrong draft. The
sequence is therefore isolated: it is recomputed in the batch, but with a prefix cache key of its
own and no drafts. An isolated sequence that computes NaN again is the culprit.
"""

import secrets
from collections.abc import Collection

from aioinfer.engine.blame import blame
from aioinfer.engine.queues import SequenceQueue
from aioinfer.engine.sequence import Sequence


class Quarantine:
    def __init__(self, running: SequenceQueue) -> None:
        self._running = running
        self.waiting_suspects = SequenceQueue()
        """The waiting sequences that must run alone. They are admitted before all others."""

    @property
    def has_trial(self) -> bool:
        """Whether a suspect is running, and so has the batch to itself."""
        return bool(self._running) and self._running[0].is_suspect

    def allows(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may join the running ones."""
        return not (self._running and (sequence.is_suspect or self.has_trial))

    def on_queued(self, sequence: Sequence) -> None:
        if sequence.is_suspect:
            self.waiting_suspects.add(sequence)

    def on_dequeued(self, sequence: Sequence) -> None:
        if sequence in self.waiting_suspects:
            self.waiting_suspects.remove(sequence)

    def blame_running(self) -> list[Sequence]:
        """Charge the running sequences with a rank's failure, and return the culprits."""
        return blame(self._running)

    @staticmethod
    def blame_non_finite(sources: Collection[Sequence]) -> list[Sequence]:
        """Return the culprits among the sequences that have computed NaN or infinity."""
        return [each for each in sources if each.is_isolated and each.finish_reason is None]

    @staticmethod
    def isolate(sequence: Sequence) -> None:
        """Make sure that any further NaN is the sequence's own. It must hold no blocks."""
        sequence.is_isolated = True
        sequence.may_draft = False
        sequence.cache_key = secrets.token_bytes(16)
        sequence.block_hashes = []
        sequence.cached_tokens = 0


def find_contaminated(
    sources: Collection[Sequence], newcomers: Collection[Sequence], block_size: int
) -> dict[Sequence, int]:
    """Return the sequences to recompute, each with the column of its first untrusted block.

    `sources` computed NaN in a step, and `newcomers` were admitted in that step or later.

    In attention, a weight of zero times NaN is NaN, so one bad token also contaminates the earlier
    tokens of its chunk. Those blocks entered the prefix cache when the step was scheduled, and any
    newcomer may have taken them before the step's result came back.
    """
    contaminated = {each: each.first_computed_position // block_size for each in sources}
    # A hash covers the whole prefix, so a sequence that shares a later block shares the first too.
    columns = {
        source.block_hashes[column]: column
        for source, column in contaminated.items()
        if column < len(source.block_hashes)
    }
    for each in newcomers:
        if shared := [columns[hash] for hash in each.block_hashes if hash in columns]:
            contaminated[each] = min(shared[0], each.first_computed_position // block_size)
    for each in newcomers:
        # A choice sends its parent's prompt logprobs with its first token, so it starts over too.
        if each.parent in contaminated:
            contaminated.setdefault(each, each.first_computed_position // block_size)
    return contaminated
