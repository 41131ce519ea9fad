"""Latent attention and its sparse indexer, at one rank's share of DeepSeek V3.2 with -tp 8.

The pooled indexer keeps one key for four tokens, as GLM-5.3-Flash's, DeepSeek V4's and Qwen4's do.
torch has the easier job, since its keys are contiguous.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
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
_NOPE = _VALUE = 128
_SCORED_AT_ONCE = 128  # tokens, in torch


def run(options: Options) -> Iterator[Row]:
    cases = []
    for name, group in ({"turn": Group(1, 2, 32)} if options.toy else _STEPS).items():
        size = _key_bytes(options, group, _LATENT + _ROPE)
        flops = 2 * group.pairs * _HEADS * (2 * _LATENT + _ROPE)
        cases.append(Case(f"attention {name}", partial(_attention, options, group), size, flops))
        cases.append(indexer_case(options, f"indexer {name}", group))
        cases.append(indexer_case(options, f"pooled indexer {name}", group, pool=4))
    return compare(options, cases)


def indexer_case(options: Options, name: str, group: Group, pool: int = 1) -> Case:
    size = _key_bytes(options, group, _INDEX_DIM)
    size = size // pool + size * group.queries * _INDEX_HEADS // group.context
    flops = 2 * group.pairs * _INDEX_HEADS * _INDEX_DIM // pool
    return Case(name, partial(_indexer, options, group, pool), size, flops)


def prefill_case(options: Options, name: str, prompt: Group) -> Case:
    """A whole prompt, from the queries to the values. Both sides expand the latents."""

    def make() -> tuple[Call, Call]:
        batch, [[slots]] = paged_batch(options, [prompt])
        queries = random(options, prompt.queries, _HEADS, _NOPE + _ROPE)
        cache = random(options, prompt.context, _LATENT + _ROPE)
        weight = random(options, _HEADS, _NOPE + _VALUE, _LATENT) * _LATENT**-0.5
        attend, scale = triton.plan_latent_attention(batch), (_NOPE + _ROPE) ** -0.5
        latents, rope_keys = cache[slots, :_LATENT], cache[slots, _LATENT:]

        def in_torch() -> list[Tensor]:
            expanded = latents @ weight.mT
            keys = torch.cat([expanded[..., :_NOPE], rope_keys.expand(_HEADS, -1, -1)], -1)
            by_head = F.scaled_dot_product_attention(
                queries.transpose(0, 1)[None],
                keys[None],
                expanded[None, ..., _NOPE:],
                is_causal=True,
            )
            return [by_head[0].transpose(0, 1)]

        return lambda: [attend(queries, cache, scale, _LATENT, None, weight)], in_torch

    size = _key_bytes(options, prompt, _LATENT + _ROPE + _HEADS * (_NOPE + _ROPE + _VALUE))
    products = prompt.pairs * (_NOPE + _ROPE + _VALUE) + prompt.context * _LATENT * (_NOPE + _VALUE)
    return Case(name, make, size, 2 * _HEADS * products)


def _key_bytes(options: Options, group: Group, width: int) -> int:
    dtype: torch.dtype = getattr(torch, options.model.dtype)
    return group.sequences * group.context * width * dtype.itemsize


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


def _indexer(options: Options, group: Group, pool: int) -> tuple[Call, Call]:
    """Inputs are -1, 0 and 1, so that scores are exact in 16 bits and the choice is not open."""
    batch, [slots] = paged_batch(options, [group])
    queries, weights, cache = (
        random(options, *shape).round().clamp(-1, 1)
        for shape in (
            (group.sequences, group.queries, _INDEX_HEADS, _INDEX_DIM),
            (group.sequences, group.queries, _INDEX_HEADS),
            (slots.numel() // pool, _INDEX_DIM),
        )
    )
    select = triton.plan_indexer(replace(batch, tokens_per_entry=pool))
    keys = cache[slots[:, ::pool] // pool]
    unseen = _unseen(group, cache)[:, pool - 1 :: pool]
    weights = weights.float()
    top_k = min(_TOP_K, group.context // 2) // pool
    entries = group.context // pool
    later_first = torch.arange(entries, device=cache.device).double() / entries

    def best_for(tokens: slice) -> Tensor:
        products = torch.einsum("sqhd,skd->sqhk", queries[:, tokens], keys).relu()
        scores = (products * weights[:, tokens, :, None]).sum(2) + later_first
        return scores.masked_fill(unseen[tokens], -torch.inf).topk(top_k).indices

    def in_torch() -> list[Tensor]:
        firsts = range(0, group.queries, _SCORED_AT_ONCE)
        best = torch.cat([best_for(slice(first, first + _SCORED_AT_ONCE)) for first in firsts], 1)
        return [best.sort().values.flatten(0, 1).int()]

    return lambda: [select(queries.flatten(0, 1), weights.flatten(0, 1), cache, top_k)], in_torch
