"""LoRA for one linear layer."""

from collections.abc import Iterator

from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape

_SLOTS = [1, -1, 0, 1] * 17  # slot 1 has more tokens than one program takes
_RANKS = [3, 40]  # a higher rank runs the same code
# With this many times the tokens, each program loops over several tiles of inputs.
_LARGE_STEP_COPIES = 32


class LoRAShape(KernelShape, frozen=True, kw_only=True):
    inputs: int
    parts: tuple[int, ...]
    """The outputs of each stacked projection, such as q, k and v."""
    max_rank: int

    kernel = "plan_adapters"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        ranks = [min(rank, self.max_rank) for rank in _RANKS]
        weights = cases.low_rank(ranks, self.max_rank, self.inputs, self.parts)
        for slots in [_SLOTS, _SLOTS * _LARGE_STEP_COPIES] if cases.pipelined else [_SLOTS]:
            y, x = cases.normal(len(slots), sum(self.parts)), cases.normal(len(slots), self.inputs)
            kernels.plan_adapters(cases.ints(slots), cases.ints(ranks))(y, x, weights)
            yield y
