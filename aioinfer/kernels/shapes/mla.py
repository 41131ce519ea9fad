"""Latent attention, the kernel that fills its cache, and the indexer of its sparse form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import HeadSizes, Parts
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.attention import DEEP, RAGGED, SHORT_TURN
from aioinfer.kernels.shapes.context_parallel import attention_results, last_shard, lengthened

# Fewer copies fill a GPU than in plain attention, since a program takes at most 16 latent heads.
_DEEP_COPIES = 128


def latent_batch(
    cases: Cases, sequences: list[tuple[int, int]], size: int, copies: int = 1, shards: int = 1
) -> tuple[Batch, Tensor]:
    """Return a batch with two tokens of padding, and a cache of [slots, size]."""
    shard = last_shard(shards)
    batch, cache = cases.batch(sequences, 1, size // 2, padding=2, copies=copies, shard=shard)
    return batch, cache.flatten(1)


class LatentAttentionShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    top_k: int | None = None
    shards: int = 1

    kernel = "plan_latent_attention"

    @property
    def sizes(self) -> HeadSizes:
        return HeadSizes(self.heads, self.latent_dim, self.nope_dim, self.rope_dim, self.value_dim)

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        if self.top_k is not None:
            yield from self._attend(kernels, cases, [(1, 5), (9, self.top_k + 7)])
        else:
            yield from self._attend(kernels, cases, RAGGED)
            # Two prompts that a GPU expands. The second prompt's keys are spread over two passes.
            long = self.sizes.min_expanded_tokens
            prompts = [(long + 5, long + 140), (2, 9), (long, long + 20)]
            yield from self._attend(kernels, cases, lengthened(prompts, self.shards))
        if cases.pipelined:
            yield from self._attend(kernels, cases, lengthened(DEEP, self.shards), _DEEP_COPIES)
            yield from self._attend(kernels, cases, lengthened(SHORT_TURN, self.shards))

    def _attend(
        self, kernels: Kernels, cases: Cases, sequences: list[tuple[int, int]], copies: int = 1
    ) -> Iterator[Tensor]:
        size = self.latent_dim + self.rope_dim
        batch, cache = latent_batch(cases, sequences, size, copies, self.shards)
        query_dim = self.nope_dim + self.rope_dim
        outputs = self.nope_dim + self.value_dim
        queries = cases.normal(len(batch.tokens), self.heads, query_dim)
        kv_b_proj = cases.normal(self.heads, outputs, self.latent_dim, scale=self.latent_dim**-0.5)
        selected = None
        if self.top_k is not None:  # select the latest keys
            skipped = (batch.positions[:, None] + 1 - self.top_k).clamp(min=0)
            selected = skipped + cases.ints(range(self.top_k))
        operands = cache, query_dim**-0.5, self.latent_dim, selected, kv_b_proj
        attend = partial(kernels.plan_latent_attention(batch), queries, *operands)
        return attention_results(attend, queries, self.shards)


class RopeAndCacheLatentShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    nope_dim: int
    latent_dim: int
    """`nope_dim` and `latent_dim` are a query's and a key's sizes without their rotary parts."""
    rope_dim: int
    interleaved: bool
    indexer: bool = False
    """An indexer's keys come normalised, and its cache has the activations' type."""

    kernel = "rope_and_cache_latent"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        query_sizes = [self.nope_dim, self.rope_dim]
        sizes = [self.latent_dim, self.rope_dim]
        batch, cache = latent_batch(cases, [(1, 300), (5, 7)], sum(sizes))
        queries = cases.normal(len(batch.tokens), self.heads, sum(query_sizes))
        keys = cases.normal(len(batch.tokens), sum(sizes))
        cache = cache.to(keys.dtype) if self.indexer else cache
        norm = None if self.indexer else cases.normal(self.latent_dim)
        angles = cases.normal(300, self.rope_dim // 2, dtype=torch.float32)
        cos_sin_cache = torch.stack([angles.cos(), angles.sin()], 1) if self.rope_dim else None
        yield kernels.rope_and_cache_latent(
            Parts(*queries.split(query_sizes, -1)), Parts(*keys.split(sizes, -1)), batch,
            cos_sin_cache, cache, norm, 1e-6, self.interleaved,
        )[:-2]  # fmt: skip
        yield cache


class IndexerShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    top_k: int
    """The number of entries that a token selects."""
    tokens_per_entry: int = 1
    expand: bool = False
    shards: int = 1

    kernel = "plan_indexer"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        """Inputs are small integers, so that scores are exact and rounding changes no choice."""
        pool = self.tokens_per_entry
        budget = self.top_k * pool
        sequences = [(1, 3), (1, budget + 70 * pool), (3, budget + pool + 1), (13, budget + 9)]
        if self.shards > 1:  # a shard of these sequences holds more than top_k entries
            sequences += lengthened(sequences[1:], self.shards)
        # Add a context of six top-k blocks, and a prefill so large that its keys are not split.
        if cases.pipelined:
            sequences += [(1, (budget + 6 * 4096 * pool) * self.shards), (600, budget + 700)]
        batch, cache = latent_batch(cases, sequences, self.head_dim, shards=self.shards)
        queries = cases.normal(len(batch.tokens), self.heads, self.head_dim).round()
        weights = cases.normal(len(batch.tokens), self.heads, dtype=torch.float32).round()
        step = min(pool, batch.block_size // self.shards)
        cache = cache[step - 1 :: step].to(queries.dtype).round().contiguous()
        select = kernels.plan_indexer(replace(batch, tokens_per_entry=pool))
        expand = self.expand and self.shards == 1
        yield select(queries, weights, cache, self.top_k, expand=expand)[:-2]
