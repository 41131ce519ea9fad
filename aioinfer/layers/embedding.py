"""The two ends of a language model, whose vocabulary is cut among a stage's ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.quantized import Quantized, Weight
from aioinfer.kernels.table import KernelTable
from aioinfer.layers.builder import Builder
from aioinfer.specs.parallel import Split


class VocabParallelEmbedding:
    def __init__(self, b: Builder, vocab_size: int, hidden_size: int | Split) -> None:
        vocabulary = b.parallel.split_vocabulary(vocab_size)
        self.table = b.table("weight", vocabulary, hidden_size)
        self._own, self._dtype = vocabulary.own, b.dtype
        self._collectives = b.collectives if b.parallel.tp_size > 1 else None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._collectives is None:
            return F.embedding(tokens, self.table).to(self._dtype)
        local = tokens - self._own.start
        held = local.clamp(0, len(self._own) - 1)
        x = F.embedding(held, self.table).masked_fill_((held != local)[:, None], 0)
        return self._collectives.all_reduce(x.to(self._dtype))


class ParallelLMHead:
    """Hidden states to float32 logits, whole on every rank of the stage."""

    def __init__(self, b: Builder, weight: Weight, vocab_size: int, soft_cap: float | None) -> None:
        self._quantized: Quantized | None = None
        if not isinstance(weight, Tensor):
            assert b.manifest.quantized_head is not None
            self._quantized = weight
            self._shape = b.manifest.quantized_head
        elif weight.is_cpu or weight.dtype == torch.float32:
            self._matrix = b.pack(weight, None)
        else:  # cuBLAS sums in float32 anyway, so this saves a rounding and a pass over the logits
            self._matrix = lambda x: torch.mm(x, weight.T, out_dtype=torch.float32)
        self._missing = len(b.parallel.split_vocabulary(vocab_size).own) - len(weight)
        self._collectives = b.collectives
        self._vocab_size, self._cap = vocab_size, soft_cap

    def __call__(self, hidden: Tensor, kernels: KernelTable) -> Tensor:
        if self._quantized is None:
            own = self._matrix(hidden)
        else:
            own = kernels[self._shape].multiply(hidden, self._quantized, None)
        if self._missing:
            own = F.pad(own, (0, self._missing))
        logits = self._collectives.all_gather(own)[:, : self._vocab_size].float().contiguous()
        return logits if self._cap is None else logits.div_(self._cap).tanh_().mul_(self._cap)
