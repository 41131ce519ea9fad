"""Sparse attention over ordinary keys and values, and the queries of its indexer."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import selection_size
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.compression import rotations
from aioinfer.kernels.shapes.context_parallel import attention_results, last_shard


class NormAndRotateShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    rotary_dim: int

    kernel = "norm_and_rotate"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        heads = cases.normal(3, self.heads + 1, self.head_dim)[:, :-1]  # a key follows the queries
        weight = cases.normal(self.head_dim, dtype=torch.float32)
        table = rotations(cases, 9, self.rotary_dim)
        yield kernels.norm_and_rotate(heads, cases.ints([8, 0, 5]), table, weight, 1e-6)


class SparseAttentionShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    top_k: int
    tokens_per_entry: int
    """The indexer selects `top_k` runs of this many tokens, and the unfinished run."""
    shards: int = 1

    kernel = "plan_sparse_attention"

    @property
    def width(self) -> int:
        """The most keys that a token attends to."""
        return selection_size(self.top_k, self.tokens_per_entry)

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        width = self.width
        small = [(1, 3), (1, 2 * width), (5, width + 2)]
        # A large step attends densely to the first of these prompts, and to the second's start.
        large = [(100, min(width, 300) + 100), (width + 30, width + 30), *small]
        for sequences in [small, large] if cases.pipelined else [small]:
            batch, cache = cases.batch(
                sequences, self.kv_heads, self.head_dim, padding=2, shard=last_shard(self.shards)
            )
            queries = cases.normal(len(batch.tokens), self.heads, self.head_dim)
            spec = AttentionSpec(scale=self.head_dim**-0.5)
            selected = cases.ints([*self.selections(sequences), *[np.arange(width)] * 2])
            attend = partial(kernels.plan_sparse_attention(batch), queries, cache, spec, selected)
            yield from attention_results(attend, queries, self.shards)

    def selections(self, sequences: Sequence[tuple[int, int]]) -> Iterator[NDArray[np.integer]]:
        """For each new token, positions like an indexer's: runs that are spread evenly."""
        ratio = self.tokens_per_entry
        for count, length in sequences:
            for seen in range(length - count + 1, length + 1):
                finished = max(seen // ratio, self.top_k)
                runs = np.arange(self.top_k + 1) * finished // self.top_k
                yield (runs[:, None] * ratio + np.arange(ratio)).ravel()[:-1]
