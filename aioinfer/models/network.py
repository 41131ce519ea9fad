"""All that the runner knows of a family: one rank's part of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.models.layers import ForwardContext, Workshop
from aioinfer.models.matrices import Matrix


class Network(ABC):
    """Only the first stage embeds, and only the last has a head or a classifier."""

    head: Matrix | None = None
    """From hidden states to the logits of tokens."""
    classifier: Matrix | None = None
    """From a pooled hidden state to the logits of labels."""

    def __init__(self, shop: Workshop) -> None:
        self.shard = shop.shard
        self.dtype = shop.weights.dtype
        self.kernels = shop.kernels
        self.adapters = shop.adapters
        self.cache_specs = shop.cache_specs

    @abstractmethod
    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        """Return [tokens, hidden]. `stream` is the stage before's, and may be overwritten."""

    def _context(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> ForwardContext:
        kernels, slots, adapt = self.kernels, batches[0].adapters, None
        if self.adapters is not None and slots is not None:
            adapt = kernels.plan_adapters(slots, self.adapters.ranks)
        attends = [kernels.plan_attention(batch) for batch in batches]
        return ForwardContext(kernels, batches, attends, caches, adapt)
