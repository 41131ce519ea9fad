"""CUDA graphs of some work, such as the forward pass, for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from aioinfer.kernels.native.tape import Recorder
from aioinfer.machine.device import Device

V = TypeVar("V")

# Padding is nearly free while a step is bound by memory, and costs at most an eighth after that.
_BUCKETS = (
    *(1, 2, 4, 8),
    *range(16, 256, 16),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4096, 256),
    *range(4096, 8193, 512),
)
_LARGEST_TAPE = 16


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
    """Runs `work(size, variant)`: by replay where a graph holds that, and directly otherwise."""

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
        self.followers: Sequence[Graphs[Any]] = ()
        """They are captured and discarded with these."""

    def capture(self, sizes: list[int]) -> None:
        own = sorted({min(size, self.largest) for size in sizes})
        # Largest first, so that the others fit in its memory.
        self._replays = {
            (size, variant): self._device.capture(partial(self._work, size, variant))
            for size in reversed(own)
            for variant in self.variants
        }
        self.sizes = own
        for follower in self.followers:
            follower.capture(sizes)

    def use_tapes(self) -> None:
        """On a CPU, where padding is not free: record each small size when it first runs."""
        self._record = Recorder()
        for follower in self.followers:
            follower.use_tapes()

    def discard(self) -> None:
        self._replays, self.sizes = {}, []
        for follower in self.followers:
            follower.discard()

    def padded(self, tokens: int) -> int:
        index = bisect_left(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) else tokens

    def run(self, size: int, variant: V) -> None:
        if replay := self._replays.get((size, variant)):
            replay()
        elif self._record is not None and size <= _LARGEST_TAPE:
            self._replays[size, variant] = self._record(partial(self._work, size, variant))
        else:
            self._work(size, variant)

    def run_variants(self, size: int) -> None:
        for variant in self.variants:
            self.run(size, variant)
