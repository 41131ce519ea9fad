"""The two ends of a language model, whose vocabulary is cut among a stage's ranks."""

import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.layers.builder import Builder


class VocabParallelEmbedding:
    def __init__(self, b: Builder, vocab_size: int, hidden_size: int) -> None:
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

    def __init__(self, b: Builder, table: Tensor, vocab_size: int, soft_cap: float | None) -> None:
        self._matrix = b.pack(table, None)
        self._collectives = b.collectives
        self._vocab_size, self._cap = vocab_size, soft_cap

    def __call__(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        logits = self._collectives.all_gather(self._matrix(hidden))
        logits = logits[:, : self._vocab_size].float().contiguous()
        return logits if self._cap is None else logits.div_(self._cap).tanh_().mul_(self._cap)
