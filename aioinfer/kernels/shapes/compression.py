"""The kernel that fills a compressed cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.mla import latent_batch


def compressed_batch(
    cases: Cases,
    sequences: Sequence[tuple[int, int]],
    size: int,
    tokens_per_entry: int,
    padding: int = 2,
) -> tuple[Batch, Tensor]:
    """Like `latent_batch`, for a compressed cache. Slots past a sequence's end are NaN."""
    batch, by_token = cases.batch(sequences, 1, size // 2, padding=padding)
    step = min(tokens_per_entry, batch.block_size)
    batch = replace(
        batch, slot_mapping=batch.slot_mapping // step, tokens_per_entry=tokens_per_entry
    )
    return batch, by_token[step - 1 :: step].flatten(1).contiguous()


def with_rows_of(other: Batch, batch: Batch) -> Batch:
    """Give a batch the rows of another cache group's batch, but leave it its own blocks."""
    table = batch.block_table.clone()
    table[other.rows] = batch.block_table[batch.rows]
    return replace(batch, rows=other.rows, block_table=table)


def rotations(cases: Cases, positions: int, rope_dim: int) -> Tensor:
    """A `cos_sin_cache` of random angles."""
    angles = cases.normal(positions, rope_dim // 2, dtype=torch.float32)
    return torch.stack([angles.cos(), angles.sin()], 1)


class CompressShape(KernelShape, frozen=True, kw_only=True):
    pooling: Pooling
    indexer: bool = False
    """An indexer's cache has the activations' type, and any other the KV cache's."""

    kernel = "compress_and_cache"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        pooling = self.pooling
        ratio = pooling.tokens_per_entry
        longest = 5 * ratio + 1
        sequences = [(1, ratio), (1, ratio + 1), (2, 3 * ratio), (2 * ratio + 3, longest)]
        tail_batch, stale = latent_batch(cases, sequences, 2)
        tail = cases.normal(len(stale), pooling.width) + 0 * stale[:, :1].float()  # keeps NaNs
        batch, cache = compressed_batch(cases, sequences, pooling.size, ratio)
        batch = with_rows_of(tail_batch, batch)

        x = cases.normal(len(batch.tokens), pooling.width + 16)[:, 16:]
        tail = tail.to(x.dtype)
        cache = cache.to(x.dtype) if self.indexer else cache
        bias = cases.normal(ratio, pooling.channels, dtype=torch.float32)
        norm = cases.normal(pooling.size, dtype=torch.float32)
        has_table = pooling.rope_dim and not pooling.carries_rotation
        weights = CompressorWeights(
            bias if pooling.gated else None,
            None if pooling.norm_eps is None else norm,
            rotations(cases, longest, pooling.rope_dim) if has_table else None,
        )
        kernels.compress_and_cache(x, pooling, weights, tail_batch, tail, batch, cache)
        yield tail
        yield cache
