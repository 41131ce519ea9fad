"""What every layer is given in a forward pass, beside its input."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import Tensor

from aioinfer.kernels import Adapt, Attend
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import KernelTable

Plan = TypeVar("Plan")


@dataclass(frozen=True, slots=True, eq=False)
class ForwardContext:
    kernels: KernelTable
    batches: Sequence[Batch]
    """One batch for each cache group. The batches differ only in their slots and block tables."""
    caches: Sequence[LayerCache]
    """The layers' caches, by the indices that `Builder.cache` gave."""
    adapt: Callable[[KernelShape], Adapt] | None
    """Gives the LoRA kernel for a projection's `LoRAShape`. None in a step with no adapters."""
    _plans: dict[Hashable, Any]

    def once(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """A value that depends only on the step's batch, made by the first layer that asks."""
        if key not in self._plans:
            self._plans[key] = make()
        return cast(Plan, self._plans[key])

    def plan(self, backend: Callable[[Batch], Plan], group: int) -> Plan:
        """The result of a kernel's `plan_` method for a cache group, computed once per step."""
        if (backend, group) not in self._plans:
            self._plans[backend, group] = backend(self.batches[group])
        return cast(Plan, self._plans[backend, group])

    def attend(self, shape: KernelShape, group: int) -> Attend:
        return self.plan(self.kernels[shape].plan_attention, group)

    def attend_within_images(self, shape: KernelShape, group: int) -> Attend:
        batch = self.batches[group]
        backend = self.kernels[shape].plan_attention
        spans = batch.media and batch.media.spans
        assert spans
        return self.once((backend, group, "images"), lambda: backend(batch.of_spans(spans)))


Module = Callable[[Tensor, ForwardContext], Tensor]
