"""CUDA graphs of a function, such as the forward pass, with one graph for each batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from aioinfer.kernels.native.tape import Recorder
from aioinfer.machine.device import Device

V = TypeVar("V")

# The capture sizes, in tokens. Padding is nearly free while a step is memory-bound, and costs at
# most an eighth beyond that.
_BUCKETS = (
    *(1, 2, 4, 8),
    *range(16, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4096, 256),
    *range(4096, 8193, 512),
)
_MAX_TAPE_TOKENS = 16  # tokens. A tape is a CPU's graph: a recorded list of C kernel calls


def buckets(max_tokens: int) -> list[int]:
    largest = min(max_tokens, _BUCKETS[-1])
    return [*(size for size in _BUCKETS if size < largest), largest]


def warm_up_sizes(sizes: Sequence[int], max_tokens: int) -> list[int]:
    """The steps to run eagerly before graphs of those sizes are captured. A capture runs nothing.

    Kernels change their tiles only from one power of two to the next, so these steps compile every
    variant, in under three times the largest step's tokens. The largest comes first, so that the
    others fit in the memory that torch has then cached.
    """
    powers = (1 << exponent for exponent in range(max(sizes).bit_length()))
    return sorted({max_tokens, *(size for size in powers if size >= min(sizes))}, reverse=True)


class Graphs(Generic[V]):
    """Runs `work(size, variant)`, by replaying a graph if there is one, and eagerly otherwise."""

    def __init__(
        self,
        work: Callable[[int, V], None],
        device: Device,
        variants: Sequence[V],
        largest: int = _BUCKETS[-1],
    ) -> None:
        self._work = work
        self._device = device
        self._replays: dict[tuple[int, V], Callable[[], None]] = {}
        self.sizes: list[int] = []
        self.variants = variants
        self.largest = largest
        self._record: Recorder | None = None
        self.dependents: Sequence[Graphs[Any]] = ()
        """Other graphs, such as a drafter's, that are captured and discarded together with these.
        """

    def capture(self, sizes: list[int]) -> None:
        own_sizes = sorted({min(size, self.largest) for size in sizes})
        # Capture the largest first, so that the smaller graphs reuse its memory pool.
        self._replays = {
            (size, variant): self._device.capture(partial(self._work, size, variant))
            for size in reversed(own_sizes)
            for variant in self.variants
        }
        self.sizes = own_sizes
        for dependent in self.dependents:
            dependent.capture(sizes)

    def use_tapes(self) -> None:
        """Use tapes on a CPU. Padding is not free there, so each size is recorded on first use."""
        self._record = Recorder()
        for dependent in self.dependents:
            dependent.use_tapes()

    def discard(self) -> None:
        self._replays = {}
        self.sizes = []
        for dependent in self.dependents:
            dependent.discard()

    def padded(self, tokens: int) -> int:
        index = bisect_left(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) else tokens

    def run(self, size: int, variant: V) -> None:
        if replay := self._replays.get((size, variant)):
            replay()
        elif self._record is not None and size <= _MAX_TAPE_TOKENS:
            self._replays[size, variant] = self._record(partial(self._work, size, variant))
        else:
            self._work(size, variant)

    def run_variants(self, size: int) -> None:
        for variant in self.variants:
            self.run(size, variant)
