"""Shapes of the merges in decode context parallelism, and inputs for checking sharded attention."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape
from aioinfer.specs.parallel import Shard


def last_shard(shards: int) -> Shard:
    """The shard that checks use, in which a sequence's first tokens see no key."""
    return Shard(shards - 1, shards)


def lengthened(sequences: Sequence[tuple[int, int]], shards: int) -> list[tuple[int, int]]:
    """Lengthen (new tokens, length) pairs, so that one shard holds as many keys as they had."""
    return [(count, length * shards) for count, length in sequences]


def attention_results(
    attend: Callable[..., Tensor], queries: Tensor, shards: int
) -> Iterator[Tensor]:
    """Yield the well-defined parts of `attend`'s results, without the two tokens of padding."""
    if shards == 1:
        yield attend()[:-2]
        return
    lse = queries.new_full(queries.shape[:2], -torch.inf, dtype=torch.float32)
    output = attend(lse=lse)
    yield output.masked_fill(lse.isneginf()[..., None], 0)[:-2]
    yield lse.exp2()[:-2]


class MergeAttentionShape(KernelShape, frozen=True, kw_only=True):
    shards: int
    heads: int
    """The rank's own heads."""
    value_dim: int
    sinks: bool = False

    kernel = "merge_attention"

    def empty_parts(self, like: Tensor, tokens: int) -> Tensor:
        """Room for the shards' results in one tensor, so that one transfer carries them.

        A head's output is followed by its log-sum-exp, padded to keep outputs 16-byte aligned.
        """
        width = self.value_dim + 16 // like.itemsize
        return like.new_empty((self.shards, tokens, self.heads, width))

    def split_parts(self, parts: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the outputs and of the log-sum-exps in a result of `empty_parts`."""
        outputs, rest = parts.tensor_split([self.value_dim], -1)
        return outputs, rest.view(torch.float32)[..., 0]

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        values = cases.normal(self.shards, 3, self.heads, self.value_dim)
        outputs, lse = self.split_parts(self.empty_parts(values, 3))
        outputs.copy_(values)
        lse.copy_(cases.normal(*lse.shape, dtype=torch.float32, scale=3))
        outputs[1:, 0] = torch.nan  # the first token has keys in only one shard
        lse[1:, 0] = -torch.inf
        sinks = cases.normal(self.heads, dtype=torch.float32, scale=3) if self.sinks else None
        yield kernels.merge_attention(outputs, lse, sinks)


class MergeCandidatesShape(KernelShape, frozen=True, kw_only=True):
    shards: int
    top_k: int

    kernel = "merge_candidates"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        """Scores are small integers, so that entries break many ties."""
        scores = cases.normal(self.shards, 3, self.top_k, dtype=torch.float32, scale=2).long()
        entries = cases.ints(range(self.shards * self.top_k)).view(-1, 1, self.shards)
        yield kernels.merge_candidates((scores << 32) + entries.transpose(0, 2))
