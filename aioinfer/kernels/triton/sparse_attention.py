"""Sparse attention over ordinary keys and values, and the queries of its indexer.

The paged attention kernel does the work, with each token as a sequence of its selected keys. The
tokens at a sequence's start select every key. A large step attends densely for those, so that a
tile of tokens reads their keys once.
"""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import AttendSelected
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.attention import PagedAttention
from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.kernels.triton.mla import sequence_per_token

MIN_DENSE_TOKENS = 128
"""In a smaller step, the launches for dense attention would cost more than they save."""


def norm_and_rotate(
    heads: Tensor, positions: Tensor, cos_sin_cache: Tensor, weight: Tensor, eps: float
) -> Tensor:
    tokens, count, size = heads.shape
    output = heads.new_empty(heads.shape)
    launch(
        _norm_and_rotate, (tokens,), heads, positions, cos_sin_cache, weight, output, eps,
        STRIDE=heads.stride(0), HEADS=count, ROWS=power_of_two(count),
        SIZE=size, COLUMNS=power_of_two(size), PAIRS=cos_sin_cache.shape[2],
    )  # fmt: skip
    return output


@triton.jit
def _norm_and_rotate(
    heads, positions, cos_sin_cache, weight, output, eps,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (head < HEADS) & (column < SIZE)
    turns = column < 2 * PAIRS
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    source = heads + token * STRIDE + head * SIZE
    x = tl.load(source + column, live, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
    x *= tl.load(weight + column, column < SIZE, other=0.0)
    other = tl.load(source + partner, live & turns, other=0.0).to(tl.float32)
    other *= tl.load(weight + partner, turns, other=0.0)

    rotation = cos_sin_cache + tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    cos = tl.load(rotation + column % PAIRS, turns, other=1.0)
    sin = tl.load(rotation + PAIRS + column % PAIRS, turns, other=0.0)
    turned = x * cos + other * tl.where(column < PAIRS, -sin, sin)
    tl.store(output + (token * HEADS + head) * SIZE + column, turned * inverse_rms, live)


def plan_sparse_attention(batch: Batch) -> AttendSelected:
    @cache
    def plan_dense(width: int) -> tuple[PagedAttention, Tensor]:
        """Attention for the tokens that select every key, and which tokens those are.

        Dense attention can take all of a sequence's new tokens, or a prompt's first tokens.
        """
        is_whole = (batch.seq_lens <= width) | (batch.seq_lens == batch.query_start_loc.diff())
        lengths = batch.seq_lens.clamp(max=width) * is_whole
        tokens = torch.arange(len(batch.tokens), dtype=torch.int32, device=lengths.device)
        sequences = torch.bucketize(tokens, batch.query_start_loc[1:], right=True)
        is_dense = batch.positions < lengths[sequences.clamp_(max=len(lengths) - 1)]
        return PagedAttention(replace(batch, seq_lens=lengths)), is_dense

    def attend(
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        selected: Tensor,
        lse: Tensor | None = None,
    ) -> Tensor:
        kv_heads, head_dim = cache.shape[2:]
        by_token = sequence_per_token(batch, selected)
        output = None
        if len(queries) >= MIN_DENSE_TOKENS:
            dense, is_dense = plan_dense(selected.shape[1])
            output = dense.run(queries, cache, spec, None, kv_heads, head_dim, lse=lse)
            by_token.seq_lens.masked_fill_(is_dense, 0)
        return PagedAttention(by_token).run(
            queries, cache, spec, None, kv_heads, head_dim, output, lse
        )

    return attend
