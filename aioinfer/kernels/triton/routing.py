"""Chooses each token's experts and lists each expert's tokens, all on the device.

A pair is one token with one of its experts, and has the number `token * chosen + choice`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import ExpertSpec
from aioinfer.kernels.triton.launch import launch, power_of_two


@dataclass(frozen=True, slots=True)
class Routes:
    experts: Tensor  # int32 [tokens, chosen], or -1 for padding
    shares: Tensor  # float32 [tokens, chosen]
    members: Tensor  # int32 [experts, tokens]: each one's pairs, in order
    counts: Tensor  # int32 [experts]

    def most_jobs(self, rows: int) -> int:
        """That any batch of this shape could need, if a job is up to `rows` pairs of one expert."""
        used = min(self.experts.numel(), len(self.counts))
        return used + (self.experts.numel() - used) // rows


def route(logits: Tensor, slots: Tensor, spec: ExpertSpec) -> Routes:
    tokens = len(logits)
    routes = Routes(
        experts=slots.new_empty((tokens, spec.top_k)),
        shares=slots.new_empty((tokens, spec.top_k), dtype=torch.float32),
        members=slots.new_empty((spec.count, tokens)),
        counts=slots.new_empty(spec.count),
    )
    launch(
        _choose_experts, (tokens,), logits.contiguous(), slots, routes.experts, routes.shares,
        COUNT=spec.count, BINS=power_of_two(spec.count), CHOSEN=spec.top_k,
        RENORMALIZE=spec.renormalize, num_warps=1,
    )  # fmt: skip
    launch(
        _list_members, (spec.count,), routes.experts, routes.members, routes.counts, tokens,
        CHOSEN=spec.top_k, BLOCK=1024,
    )  # fmt: skip
    return routes


@triton.jit
def find_job(members, counts, job, tokens, COUNT: tl.constexpr, ROWS: tl.constexpr):
    """Return its expert, its pairs, and which of those are real. A spare job's expert is COUNT."""
    every = tl.arange(0, triton.next_power_of_2(COUNT))
    sizes = tl.load(counts + every, every < COUNT, other=0)
    jobs = tl.cdiv(sizes, ROWS)
    before = (tl.cumsum(jobs, 0) <= job) & (every < COUNT)
    expert = tl.sum(before.to(tl.int32), 0)
    place = (job - tl.sum(tl.where(before, jobs, 0), 0)) * ROWS + tl.arange(0, ROWS)
    real = place < tl.sum(tl.where(every == expert, sizes, 0), 0)
    return expert, tl.load(members + expert * tokens + place, real, other=0), real


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _choose_experts(
    logits, slots, experts, shares,
    COUNT: tl.constexpr, BINS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    token, every = tl.program_id(0), tl.arange(0, BINS)
    is_real = tl.load(slots + token) >= 0
    scores = tl.load(logits + token * COUNT + every, every < COUNT, other=-float("inf"))
    scores = tl.where(scores == scores, scores.to(tl.float32), -float("inf"))
    odds = tl.exp(scores - tl.max(scores, 0))
    # Whatever the logits hold, a token gets distinct experts that exist: `members` relies on it.
    left = tl.where(every < COUNT, tl.where(odds >= 0, odds, 0.0), -1.0)
    choices = tl.full([BINS], -1, tl.int32)
    for choice in range(CHOSEN):
        best = every == tl.min(tl.where(left == tl.max(left, 0), every, BINS), 0)
        choices, left = tl.where(best, choice, choices), tl.where(best, -1.0, left)

    total = tl.sum(tl.where(choices >= 0, odds, 0.0) if RENORMALIZE else odds, 0)
    tl.store(experts + token * CHOSEN + choices, tl.where(is_real, every, -1), choices >= 0)
    tl.store(shares + token * CHOSEN + choices, odds / total, choices >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(experts, members, counts, tokens, CHOSEN: tl.constexpr, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for base in range(0, tokens * CHOSEN, BLOCK):
        pair = base + tl.arange(0, BLOCK)
        mine = tl.load(experts + pair, pair < tokens * CHOSEN, other=-1) == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + expert * tokens + place, pair, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)
