"""CUDA graphs of the forward pass, for each bucket of batch sizes, with and without adapters."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from aioinfer.device import Device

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


def buckets(max_tokens: int) -> list[int]:
    largest = min(max_tokens, _BUCKETS[-1])
    return [*(size for size in _BUCKETS if size < largest), largest]


class Graphs:
    """Runs `work(size, adapted)`: by replay where a graph holds that, and directly otherwise."""

    def __init__(self, work: Callable[[int, bool], None], device: Device, adapters: bool) -> None:
        self._work = work
        self._device = device
        self._replays: dict[tuple[int, bool], Callable[[], None]] = {}
        self.sizes: list[int] = []
        self.variants = (True, False) if adapters else (False,)

    def capture(self, sizes: list[int]) -> None:
        # Largest first, so that the others fit in its memory.
        self._replays = {
            (size, adapted): self._device.capture(partial(self._work, size, adapted))
            for size in sorted(sizes, reverse=True)
            for adapted in self.variants
        }
        self.sizes = sorted(sizes)

    def discard(self) -> None:
        self._replays, self.sizes = {}, []

    def padded(self, tokens: int) -> int:
        index = bisect_left(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) else tokens

    def run(self, size: int, adapted: bool) -> None:
        if replay := self._replays.get((size, adapted)):
            replay()
        else:
            self._work(size, adapted)
