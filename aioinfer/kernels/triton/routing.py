"""Chooses each token's experts and lists each expert's tokens, all on the device.

A pair is one token with one of its experts, and has the number `token * top_k + choice`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.specs.mlp import Routing

_NEG_INF = tl.constexpr(-float("inf"))
_LOWEST = tl.constexpr(-1e30)  # the lowest score of a real expert, which still beats padding


@dataclass(frozen=True, slots=True)
class Pairs:
    """A step's pairs, sorted by expert. The pairs of padding tokens are left out."""

    ids: Tensor  # int32 [tokens, top_k]
    members: Tensor  # int32 [experts, tokens]: each expert's pairs, in order
    counts: Tensor  # int32 [experts]

    def max_jobs(self, rows: int) -> int:
        """The most jobs that this shape can need, if a job is up to `rows` pairs of an expert."""
        used = min(self.ids.numel(), len(self.counts))
        return used + (self.ids.numel() - used) // rows


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
    assigned: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    ids = logits.new_empty((tokens, routing.top_k), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    launch(
        _route, (tokens,), logits.contiguous(), bias, expert_scales, assigned, ids, weights,
        float(routing.scale),
        GROUPS=groups, EACH=count // groups, TOP_GROUPS=routing.top_groups, TOP_K=routing.top_k,
        GROUP_BINS=power_of_two(groups), BINS=power_of_two(count // groups),
        SCORING=routing.scoring, RENORMALIZE=routing.renormalize, num_warps=1,
    )  # fmt: skip
    return ids, weights


def sort_pairs(ids: Tensor, slots: Tensor, experts: int) -> Pairs:
    tokens, top_k = ids.shape
    pairs = Pairs(ids, members=ids.new_empty((experts, tokens)), counts=ids.new_empty(experts))
    launch(
        _sort_pairs, (experts,), ids, slots, pairs.members, pairs.counts, tokens,
        TOP_K=top_k, BLOCK=1024,
    )  # fmt: skip
    return pairs


@triton.jit
def find_job(members, counts, job, tokens, COUNT: tl.constexpr, ROWS: tl.constexpr):
    """Return a job's expert, pairs, and mask of real pairs. A spare job's expert is COUNT."""
    every = tl.arange(0, triton.next_power_of_2(COUNT))
    sizes = tl.load(counts + every, every < COUNT, other=0)
    jobs = tl.cdiv(sizes, ROWS)
    before = (tl.cumsum(jobs, 0) <= job) & (every < COUNT)
    expert = tl.sum(before.to(tl.int32), 0)
    place = (job - tl.sum(tl.where(before, jobs, 0), 0)) * ROWS + tl.arange(0, ROWS)
    real = place < tl.sum(tl.where(every == expert, sizes, 0), 0)
    return expert, tl.load(members + expert * tokens + place, real, other=0), real


@triton.jit
def _route(
    logits, bias, expert_scales, assigned, ids, weights, scale,
    GROUPS: tl.constexpr, EACH: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    GROUP_BINS: tl.constexpr, BINS: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    """Each program takes one token, with each group of experts padded to `BINS`."""
    token, place = tl.program_id(0), tl.arange(0, GROUP_BINS * BINS)
    expert = place // BINS * EACH + place % BINS
    exists = (place // BINS < GROUPS) & (place % BINS < EACH)
    row = tl.load(logits + token * (GROUPS * EACH) + expert, exists, other=_NEG_INF).to(tl.float32)
    row = tl.where(row == row, row, _NEG_INF)
    scores = _scores(row, SCORING)

    choice_scores = scores
    if assigned is not None:
        choice_scores = tl.zeros_like(scores)
        for k in tl.static_range(TOP_K):
            choice_scores += (expert == tl.load(assigned + token * TOP_K + k)).to(tl.float32)
        scores *= choice_scores
    if bias is not None:
        choice_scores += tl.load(bias + expert, exists, other=0.0)
    # Whatever the logits hold, a token gets distinct experts that exist: `members` relies on it.
    choice_scores = tl.where(
        exists, tl.where(choice_scores > _LOWEST, choice_scores, _LOWEST), _NEG_INF
    )
    if GROUPS > 1:
        grouped = tl.reshape(choice_scores, [GROUP_BINS, BINS])
        group_scores = tl.max(grouped, 1)
        if bias is not None:
            within = tl.arange(0, BINS)[None, :]
            first = tl.min(tl.where(grouped == group_scores[:, None], within, BINS), 1)
            group_scores += tl.max(tl.where(within == first[:, None], _NEG_INF, grouped), 1)
        kept = _ranks(group_scores, TOP_GROUPS) >= 0
        choice_scores = tl.reshape(tl.where(kept[:, None], grouped, _NEG_INF), [GROUP_BINS * BINS])

    choice = _ranks(choice_scores, TOP_K)
    chosen = choice >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 0) + 1e-20  # sigmoids may all be zero
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, exists, other=0.0)
    tl.store(ids + token * TOP_K + choice, expert, chosen)
    tl.store(weights + token * TOP_K + choice, scores * scale, chosen)


@triton.jit
def _scores(logits, SCORING: tl.constexpr):
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits, 0))
        scores /= tl.sum(scores, 0)
    elif SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-logits))
    else:
        tl.static_assert(SCORING == "sqrtsoftplus")
        small = tl.exp(-tl.abs(logits))
        # log(1 + x) loses a small x to rounding, and its series does not.
        series = small * (1.0 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        log1p = tl.where(small < 0.05, series, tl.log(1.0 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _ranks(values, BEST: tl.constexpr):
    """Rank the values from 0 for the largest, with -1 past the top `BEST`. The first wins a tie."""
    SIZE: tl.constexpr = values.shape[0]
    every, ranks = tl.arange(0, SIZE), tl.full([SIZE], -1, tl.int32)
    for rank in range(BEST):
        best = every == tl.min(tl.where(values == tl.max(values, 0), every, SIZE), 0)
        ranks, values = tl.where(best, rank, ranks), tl.where(best, _NEG_INF, values)
    return ranks


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _sort_pairs(ids, slots, members, counts, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for base in range(0, tokens * TOP_K, BLOCK):
        pair = base + tl.arange(0, BLOCK)
        inside = pair < tokens * TOP_K
        real = tl.load(slots + pair // TOP_K, inside, other=-1) >= 0
        is_member = real & (tl.load(ids + pair, inside, other=-1) == expert)
        place = count + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert * tokens + place, pair, is_member)
        count += tl.sum(is_member.to(tl.int32), 0)
    tl.store(counts + expert, count)
