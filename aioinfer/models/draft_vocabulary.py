"""A drafter's LM head, which may cover only the most frequent of its target's tokens."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.errors import ConfigError
from aioinfer.kernels.table import KernelTable
from aioinfer.layers.builder import Builder
from aioinfer.layers.embedding import ParallelLMHead
from aioinfer.layers.parameters import derive
from aioinfer.models.network import ModelSpec


class DraftVocabulary:
    """A drafter whose checkpoint has no `lm_head` uses its tokens' rows of the target's head."""

    def __init__(self, b: Builder, spec: ModelSpec, size: int | None) -> None:
        self.size = size = size or spec.vocab_size
        self._vocab_size = spec.vocab_size
        is_reduced = size < spec.vocab_size
        self._has_own_head = is_reduced if b.stored is None else b.has_matrix("lm_head")
        if self._has_own_head:
            weight = b.head(b.parallel.split_vocabulary(size), spec.hidden_size)
            self._lm_head = ParallelLMHead(b, weight, size, spec.hidden_size, None)
        self._token_ids = None
        if is_reduced:
            token_ids = partial(_token_ids, vocab_size=spec.vocab_size)
            self._token_ids = b.hold(derive(token_ids, b.integers("d2t", size), may_refuse=True))

    def borrow(self, target_head: ParallelLMHead) -> None:
        if not self._has_own_head:
            self._lm_head = target_head

    def logits(self, hidden: Tensor, kernels: KernelTable) -> Tensor:
        """The logits of the drafter's `size` tokens."""
        logits = self._lm_head.project(hidden, kernels)
        if self._has_own_head:
            return logits
        logits = with_vocab_size(logits, self._vocab_size)
        return logits if self._token_ids is None else logits.index_select(1, self._token_ids)

    def expand(self, logits: Tensor) -> Tensor:
        """Spread logits over the target's vocabulary, so that both sample with the same noise."""
        if self._token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return whole.index_copy_(1, self._token_ids, logits)


def with_vocab_size(logits: Tensor, size: int) -> Tensor:
    """Pad or crop logits. Two models with one tokenizer may pad their vocabularies differently."""
    missing = size - logits.shape[1]
    return F.pad(logits, (0, missing), value=-torch.inf) if missing else logits


def _token_ids(d2t: Tensor, vocab_size: int) -> Tensor:
    """The target's id for each draft token. `d2t` stores the differences between the two ids."""
    ids = d2t + torch.arange(len(d2t), device=d2t.device)
    if int(ids.min()) < 0 or int(ids.max()) >= vocab_size:
        raise ConfigError(f"The drafter's d2t names tokens outside a vocabulary of {vocab_size}.")
    return ids
