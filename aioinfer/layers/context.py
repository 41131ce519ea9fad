"""What every layer is given in a forward pass, beside its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.kernels import Adapt, Attend, Kernels


@dataclass(frozen=True, slots=True)
class ForwardContext:
    kernels: Kernels
    batches: Sequence[Batch]
    """One for each cache group. They differ only in where things are cached."""
    caches: Sequence[LayerCache]
    """By the indices that `Builder.cache` gave."""
    adapt: Adapt | None
    _attends: dict[int, Attend]

    def attend(self, group: int) -> Attend:
        """That group's attention backend, planned once for all its layers."""
        if group not in self._attends:
            self._attends[group] = self.kernels.plan_attention(self.batches[group])
        return self._attends[group]


Module = Callable[[Tensor, ForwardContext], Tensor]
