"""Paged attention, and the kernel that fills its cache."""

from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.context_parallel import attention_results, last_shard, lengthened

# (new tokens, length): a decode that is split, one that is not, a short chunk and a long one.
RAGGED = [(1, 300), (1, 5), (3, 40), (37, 150)]
_WINDOW = 100  # a longer window runs the same code, but would mask no key of these sequences
# With few sequences, keys are split into pieces of only a tile or two. This many copies fill a GPU
# without splitting, so each program loops over six tiles of up to 128 keys.
DEEP, DEEP_COPIES = [(1, 800), (3, 790), (12, 810)], 512
SHORT_TURN = [(20, 2100)]  # a short prefill on a long context, whose keys are split
LARGE_STEP = [(1, 300), (450, 900), (3, 40), (70, 70)]  # a prefill that flash-attn would take


class AttentionShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    spec: AttentionSpec
    sinks: bool = False
    shards: int = 1
    """The ranks that share out the cache. `heads` counts the query heads of them all."""

    kernel = "plan_attention"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        window = self.spec.window and min(self.spec.window, _WINDOW)
        yield from self._attend(kernels, cases, RAGGED, 1, window)
        if cases.pipelined:
            yield from self._attend(
                kernels, cases, lengthened(DEEP, self.shards), DEEP_COPIES, None
            )
            yield from self._attend(kernels, cases, lengthened(SHORT_TURN, self.shards), 1, None)
            yield from self._attend(kernels, cases, LARGE_STEP, 1, None)

    def _attend(
        self,
        kernels: Kernels,
        cases: Cases,
        sequences: list[tuple[int, int]],
        copies: int,
        window: int | None,
    ) -> Iterator[Tensor]:
        shard = last_shard(self.shards)
        batch, cache = cases.batch(
            sequences, self.kv_heads, self.head_dim, padding=2, copies=copies, shard=shard
        )
        queries = cases.normal(len(batch.tokens), self.heads, self.head_dim)
        sinks = cases.normal(self.heads, dtype=torch.float32, scale=3) if self.sinks else None
        spec = replace(self.spec, window=window)
        attend = partial(kernels.plan_attention(batch), queries, cache, spec, sinks)
        return attention_results(attend, queries, self.shards)


class RopeAndCacheShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    """The number of a head's values that are rotated, which may be 0."""
    qk_norm: bool = False
    float32_norm: bool = False
    """Whether the norm's weights are float32, whatever the activations are."""

    kernel = "rope_and_cache"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        batch, cache = cases.batch(RAGGED, self.kv_heads, self.head_dim, padding=2)
        qkv = cases.normal(len(batch.tokens), self.heads + 2 * self.kv_heads, self.head_dim)
        positions = max(length for _, length in RAGGED)
        angles = cases.normal(positions, self.rotary_dim // 2, dtype=torch.float32)
        cos_sin_cache = torch.stack([angles.cos(), angles.sin()], 1) if self.rotary_dim else None
        norm_dtype = torch.float32 if self.float32_norm else None
        qk_norm = cases.normal(2, self.head_dim, dtype=norm_dtype) if self.qk_norm else None
        yield kernels.rope_and_cache(qkv, batch, cos_sin_cache, cache, qk_norm, 1e-6)[:-2]
        yield cache
