"""Latent attention and its sparse indexer, at one rank's share of DeepSeek V3.2 with -tp 8.

torch has the easier job, since its keys are contiguous.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from aioinfer.kernels import triton
from bench.gpu.attention import Group, paged_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_STEPS = {
    "decode 1 x 32k": Group(1, 1, 32768),
    "decode 64 x 4k": Group(64, 1, 4096),
    "turn 128 on 8k": Group(1, 128, 8192),
}
_HEADS, _LATENT, _ROPE = 16, 512, 64
_INDEX_HEADS, _INDEX_DIM, _TOP_K = 64, 128, 2048


def run(options: Options) -> Iterator[Row]:
    cases, item = [], getattr(torch, options.model.dtype).itemsize
    for name, group in ({"turn": Group(1, 2, 32)} if options.toy else _STEPS).items():
        keys = group.sequences * group.context
        for kind, make, width, flops in (
            ("attention", _attention, _LATENT + _ROPE, _HEADS * (2 * _LATENT + _ROPE)),
            ("indexer", _indexer, _INDEX_DIM, _INDEX_HEADS * _INDEX_DIM),
        ):
            work = keys * width * item, 2 * flops * keys * group.queries
            cases.append(Case(f"{kind} {name}", partial(make, options, group), *work))
    return compare(options, cases)


def _unseen(group: Group, like: Tensor) -> Tensor:
    """[queries, context]: which keys come after each query."""
    positions = torch.arange(group.context, device=like.device)
    return positions > positions[-group.queries :, None]


def _attention(options: Options, group: Group) -> tuple[Call, Call]:
    batch, [slots] = paged_batch(options, [group])
    width = _LATENT + _ROPE
    queries = random(options, group.sequences, group.queries, _HEADS, width)
    cache = random(options, slots.numel(), width)
    attend, keys, unseen = triton.plan_latent_attention(batch), cache[slots], _unseen(group, cache)

    def in_torch() -> list[Tensor]:
        scores = torch.einsum("sqhd,skd->sqhk", queries, keys) * width**-0.5
        shares = scores.masked_fill(unseen[:, None], -torch.inf).softmax(-1)
        return [torch.einsum("sqhk,skd->sqhd", shares, keys[..., :_LATENT]).flatten(0, 1)]

    return lambda: [attend(queries.flatten(0, 1), cache, width**-0.5, _LATENT)], in_torch


def _indexer(options: Options, group: Group) -> tuple[Call, Call]:
    """Inputs are -1, 0 and 1, so that scores are exact in 16 bits and the choice is not open."""
    batch, [slots] = paged_batch(options, [group])
    queries, weights, cache = (
        random(options, *shape).round().clamp(-1, 1)
        for shape in (
            (group.sequences, group.queries, _INDEX_HEADS, _INDEX_DIM),
            (group.sequences, group.queries, _INDEX_HEADS),
            (slots.numel(), _INDEX_DIM),
        )
    )
    select, keys, unseen = triton.plan_indexer(batch), cache[slots], _unseen(group, cache)
    weights, top_k = weights.float(), min(_TOP_K, group.context // 2)
    later_first = torch.arange(group.context, device=cache.device).double() / group.context

    def in_torch() -> list[Tensor]:
        products = torch.einsum("sqhd,skd->sqhk", queries, keys).relu()
        scores = (products * weights[..., None]).sum(2) + later_first
        best = scores.masked_fill(unseen, -torch.inf).topk(top_k).indices
        return [best.sort().values.flatten(0, 1).int()]

    return lambda: [select(queries.flatten(0, 1), weights.flatten(0, 1), cache, top_k)], in_torch
