"""The order in which sequences are served: by priority, and then first come, first served.

The same order decides admission and preemption. The first waiting sequence is admitted next, and
the last running sequence is preempted next. A preempted sequence keeps its place in the order.
With several API keys, that holds within each key, and `fair_share.py` chooses among the keys.
"""

from bisect import bisect_left, insort
from operator import attrgetter

from aioinfer.engine.sequence import Sequence

FLEX_PRIORITY = 1 << 64
"""Added to a flex request's priority, which puts it behind any 64-bit priority."""
_ORDER = attrgetter("order")


class SequenceQueue(list[Sequence]):
    """A list that `add` and `remove` keep sorted by `Sequence.order`."""

    def add(self, sequence: Sequence) -> None:
        insort(self, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        del self[bisect_left(self, sequence.order, key=_ORDER)]


class WaitingQueue(SequenceQueue):
    def __init__(self) -> None:
        super().__init__()
        self.num_prompt_tokens = 0

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        self.num_prompt_tokens += sequence.prompt_length

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        self.num_prompt_tokens -= sequence.prompt_length

    def outranks(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence has a more urgent priority. Arrival does not count here."""
        return bool(self) and self[0].order[0] < sequence.order[0]
