"""What adapters add to one linear layer."""

from collections.abc import Iterator

from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape

_SLOTS = [1, -1, 0, 1] * 17  # slot 1 has more tokens than one program takes
_RANKS = [3, 40]  # a higher one runs no other code
_CROWD = 32  # times as many tokens, so that the inputs are not split into a step or two each


class LoRAShape(KernelShape, frozen=True, kw_only=True):
    inputs: int
    parts: tuple[int, ...]
    """The outputs of each stacked projection, such as q, k and v."""
    max_rank: int

    kernel = "plan_adapters"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        ranks = [min(rank, self.max_rank) for rank in _RANKS]
        weights = cases.low_rank(ranks, self.max_rank, self.inputs, self.parts)
        for slots in [_SLOTS, _SLOTS * _CROWD] if cases.pipelined else [_SLOTS]:
            y, x = cases.normal(len(slots), sum(self.parts)), cases.normal(len(slots), self.inputs)
            kernels.plan_adapters(cases.ints(slots), cases.ints(ranks))(y, x, weights)
            yield y
