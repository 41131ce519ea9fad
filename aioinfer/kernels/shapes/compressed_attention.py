"""DeepSeek V4's attention, and the rotation of its indexer's queries."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.compression import compressed_batch, rotations, with_rows_of

_DEEP_ENTRIES = 200  # more than six tiles
_UNSPLIT_TOKENS = 140  # more than half of any GPU's SMs, so that one program has a token's keys


class RopeHeadsShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    rope_dim: int

    kernel = "rope_heads"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        x = cases.normal(3, self.heads, self.head_dim)
        yield kernels.rope_heads(x, cases.ints([8, 0, 3]), rotations(cases, 9, self.rope_dim))


class CompressedAttentionShape(KernelShape, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    rope_dim: int
    window: int
    tokens_per_entry: int | None = None
    """None for a layer that has only the window."""
    top_k: int | None = None

    kernel = "compressed_attention"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        ratio = self.tokens_per_entry or 1
        long = self.window + ratio * ((self.top_k or 2) + 1)
        yield from self._attend(kernels, cases, [(1, long)], padding=0)
        yield from self._attend(kernels, cases, [(1, 1), (2, ratio + 1), (2, long + 1)])
        if cases.pipelined:
            deep = long + ratio * _DEEP_ENTRIES
            yield from self._attend(kernels, cases, [(1, deep)], padding=0)
            yield from self._attend(kernels, cases, [(_UNSPLIT_TOKENS, deep)])

    def _attend(
        self, kernels: Kernels, cases: Cases, sequences: list[tuple[int, int]], padding: int = 2
    ) -> Iterator[Tensor]:
        batch, cache = cases.batch(sequences, 1, self.head_dim // 2, padding=padding)
        tokens = len(batch.tokens)
        entries = None
        if ratio := self.tokens_per_entry:
            own, compressed = compressed_batch(cases, sequences, self.head_dim, ratio, padding)
            selected = None
            if self.top_k is not None:  # select the latest entries
                skipped = ((batch.positions[:, None] + 1) // ratio - self.top_k).clamp(min=0)
                selected = skipped + cases.ints(range(self.top_k))
            entries = Entries(with_rows_of(batch, own), compressed, selected)
        weights = SharedKVWeights(
            cases.normal(self.head_dim, dtype=torch.float32),
            cases.normal(self.heads, dtype=torch.float32, scale=3),
            rotations(cases, max(length for _, length in sequences), self.rope_dim),
            1e-6,
        )
        queries = cases.normal(tokens, self.heads, self.head_dim)
        kv = cases.normal(tokens, 16 + self.head_dim)[:, 16:]
        window = Window(batch, cache.flatten(1), self.window)
        result = kernels.compressed_attention(queries, kv, weights, window, entries)
        yield result[: tokens - padding]
        yield window.cache
