"""The heads that turn a block's logits into draft tokens.

A block's positions are computed at once, so none knows which token the one before it will take.
DSpark's Markov head and DFlash2's selector correct each position's logits for that token, at a
small fraction of a forward pass's cost.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.models.dflash_config import DFlashSettings
from aioinfer.models.draft_head import Sample
from aioinfer.models.network import ModelSpec


class BlockHead(Protocol):
    def __call__(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, sample: Sample, ctx: ForwardContext
    ) -> None:
        """`logits` and `hidden` are [sequences, drafts, ...]. An anchor is a last known token."""


def block_head(b: Builder, spec: ModelSpec, settings: DFlashSettings) -> BlockHead:
    if settings.markov_rank:
        return MarkovHead(b / "markov_head", spec, settings)
    if settings.selector_rank:
        return CandidateSelector(b / "candidate_selector", spec, settings)
    return _sample_independently


def _sample_independently(
    logits: Tensor, hidden: Tensor, anchors: Tensor, sample: Sample, ctx: ForwardContext
) -> None:
    sample(logits, 0)


class MarkovHead:
    """DSpark's head: adds a low-rank bias that depends on the previous token."""

    def __init__(self, b: Builder, spec: ModelSpec, settings: DFlashSettings) -> None:
        rank = settings.markov_rank
        hidden = spec.hidden_size
        self._kind = settings.markov_head_type
        self._w1 = b.hold(b.table("markov_w1.weight", spec.vocab_size, rank))
        size = settings.draft_vocab_size or spec.vocab_size
        self._w2 = ColumnParallelLinear(b, rank, ("markov_w2", size))
        if self._kind == "gated":
            self._gates = ColumnParallelLinear(b, hidden + rank, ("gate_proj", rank), bias=True)
        elif self._kind == "rnn":
            outputs = "joint_proj", 3 * rank
            self._gates = ColumnParallelLinear(b, 2 * rank + hidden, outputs, bias=True)

    def __call__(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, sample: Sample, ctx: ForwardContext
    ) -> None:
        tokens = anchors
        state = None
        for index in range(logits.shape[1]):
            x = F.embedding(tokens, self._w1).to(hidden.dtype)
            if self._kind == "gated":
                x = x * self._gates(torch.cat([hidden[:, index], x], 1), ctx).sigmoid()
            elif self._kind == "rnn":
                state = torch.zeros_like(x) if state is None else state
                gates = self._gates(torch.cat([state, x, hidden[:, index]], 1), ctx)
                keep, candidate, output = gates.chunk(3, 1)
                state = torch.lerp(candidate.tanh(), state, keep.sigmoid())
                x = output.tanh()
            tokens = sample((logits[:, index] + self._w2(x, ctx))[:, None], index)


class CandidateSelector:
    """DFlash2's head: rescores a position's top candidates as successors of the previous token."""

    def __init__(self, b: Builder, spec: ModelSpec, settings: DFlashSettings) -> None:
        rank = settings.selector_rank
        self._top_k = settings.selector_top_k
        self._predecessors = b.hold(b.table("predecessor_codebook", spec.vocab_size, rank))
        self._successors = b.hold(b.table("successor_codebook", spec.vocab_size, rank))
        self._projection = ColumnParallelLinear(b, spec.hidden_size, ("hidden_projection", rank))

    def __call__(
        self, logits: Tensor, hidden: Tensor, anchors: Tensor, sample: Sample, ctx: ForwardContext
    ) -> None:
        scores, candidates = logits.topk(self._top_k)
        projected = self._projection(hidden.flatten(0, 1), ctx).view(*hidden.shape[:2], 1, -1)
        successors = F.embedding(candidates, self._successors).float() * projected
        logits.fill_(-torch.inf)
        tokens = anchors
        for index in range(logits.shape[1]):
            predecessors = F.embedding(tokens, self._predecessors)[:, None]
            rescored = (successors[:, index] * predecessors).sum(-1).add_(scores[:, index])
            logits[:, index].scatter_(1, candidates[:, index], rescored)
            tokens = sample(logits[:, index, None], index)
