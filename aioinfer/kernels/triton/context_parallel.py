"""Merges what the ranks found in their shards of a cache: attention, and the indexer's top k."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.attention import LOG2_E, LOWEST
from aioinfer.kernels.triton.indexer import find_cutoff, read_scores
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two


def merge_attention(outputs: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    shards, tokens, heads, size = outputs.shape
    merged = outputs.new_empty((tokens, heads, size))
    launch(
        _merge_attention, (tokens * heads,), outputs, lse, sinks, merged,
        STRIDE=outputs.stride(2), LSE_STRIDE=lse.stride(2), SHARDS=shards, HEADS=heads,
        SIZE=size, DIMS=power_of_two(size), num_warps=4,
    )  # fmt: skip
    return merged


@triton.jit
def _merge_attention(
    outputs, lses, sinks, merged, STRIDE: tl.constexpr, LSE_STRIDE: tl.constexpr,
    SHARDS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Each program takes one head of one token."""
    row = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, SHARDS).to(tl.int64) * tl.num_programs(0) + row
    dim = tl.arange(0, DIMS)
    lse = tl.load(lses + rows * LSE_STRIDE)
    exists = (lse != -float("inf"))[:, None] & (dim < SIZE)[None, :]
    parts = tl.load(outputs + rows[:, None] * STRIDE + dim[None, :], exists, other=0.0)
    highest = tl.maximum(tl.max(lse, 0), LOWEST)
    weights = tl.exp2(lse - highest)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + row % HEADS) * LOG2_E - highest)
    result = tl.sum(parts.to(tl.float32) * weights[:, None], 0) / total
    tl.store(merged + row * SIZE + dim, result, dim < SIZE)


def merge_candidates(candidates: Tensor) -> Tensor:
    shards, tokens, top_k = candidates.shape
    count = shards * top_k
    by_token = candidates.new_empty((tokens, blocks_of(count, 16) * 16))  # as `read_scores` needs
    by_token[:, :count].unflatten(1, (shards, top_k)).copy_(candidates.transpose(0, 1))
    selected = candidates.new_empty((tokens, top_k), dtype=torch.int32)
    launch(
        _merge_candidates, (tokens,), by_token, selected, count, by_token.stride(0),
        TOP_K=top_k, BLOCK=2048, num_warps=16,
    )  # fmt: skip
    return selected


@triton.jit
def _merge_candidates(
    candidates, selected, count, stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    candidates += token * stride
    cutoff, _ = find_cutoff(candidates, count, TOP_K, BLOCK)
    taken = 0
    for base in range(0, count, BLOCK):
        candidate = read_scores(candidates, base + tl.arange(0, BLOCK), count)
        chosen = (candidate >= cutoff).to(tl.int32)
        place = taken + tl.cumsum(chosen, 0) - 1
        # Only the candidates of padding can tie.
        stored = (chosen == 1) & (place < TOP_K)
        tl.store(selected + token * TOP_K + place, candidate.to(tl.int32), stored)
        taken += tl.sum(chosen, 0)
