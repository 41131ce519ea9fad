"""The embedding and the LM head, whose vocabulary is split among a stage's ranks."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.table import KernelTable
from aioinfer.layers.builder import Builder
from aioinfer.layers.matrices import invariant
from aioinfer.layers.parameters import Recipe
from aioinfer.specs.parallel import Split


class VocabParallelEmbedding:
    def __init__(self, b: Builder, vocab_size: int, hidden_size: int | Split) -> None:
        vocabulary = b.parallel.split_vocabulary(vocab_size)
        recipe = b.table("weight", vocabulary, hidden_size)
        self.table = table = b.hold(recipe)
        self.tied = Recipe(recipe.sources, lambda *_: table)
        """The recipe for a tied head. A head is listed later, so the table is loaded by then."""
        self._own = vocabulary.own
        self._dtype = b.dtype
        self._collectives = b.collectives if b.parallel.tp_size > 1 else None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._collectives is None:
            return F.embedding(tokens, self.table).to(self._dtype)
        local = tokens - self._own.start
        held = local.clamp(0, len(self._own) - 1)
        x = F.embedding(held, self.table).masked_fill_((held != local)[:, None], 0)
        return self._collectives.all_reduce(x.to(self._dtype))


class ParallelLMHead:
    """Computes float32 logits, and gathers the whole vocabulary on every rank of the stage."""

    def __init__(
        self,
        b: Builder,
        weight: Recipe[Weight],
        vocab_size: int,
        hidden_size: int,
        soft_cap: float | None,
    ) -> None:
        rows = len(b.parallel.split_vocabulary(vocab_size).own)
        self._quantized: Weight | None = None
        self._missing_rows = 0
        if b.manifest.quantized_head is not None:
            self._quantized = b.hold(weight)
            self._shape = b.manifest.quantized_head
            self._missing_rows = rows - len(self._quantized)
        elif b.invariant_products:
            self._matrix = invariant(cast(Tensor, b.hold(weight)), None, torch.float32)
        elif b.device.type == "cpu" or b.dtype == torch.float32:
            self._matrix = b.dense(weight, rows, hidden_size)
        else:  # cuBLAS sums in float32 anyway, so this saves a rounding and a pass over the logits
            table = cast(Tensor, b.hold(weight))
            self._matrix = lambda x: torch.mm(x, table.T, out_dtype=torch.float32)
        self._collectives = b.collectives
        self._vocab_size = vocab_size
        self._cap = soft_cap

    def __call__(self, hidden: Tensor, kernels: KernelTable) -> Tensor:
        logits = self.project(hidden, kernels)
        return logits if self._cap is None else logits.div_(self._cap).tanh_().mul_(self._cap)

    def project(self, hidden: Tensor, kernels: KernelTable) -> Tensor:
        """The plain product, which is what a drafter that shares this head was trained with."""
        if self._quantized is None:
            own = self._matrix(hidden)
        else:
            own = kernels[self._shape].multiply(hidden, self._quantized, None)
        if self._missing_rows:
            own = F.pad(own, (0, self._missing_rows))
        return self._collectives.all_gather(own)[:, : self._vocab_size].float().contiguous()
