"""Finds the lowest scaled logit that survives min-p, top-k and top-p, without a sort.

The maxima of the slices give a lower bound on the cutoff. The logits above that bound, usually a
few hundred, are gathered, and one program for each row of logits bisects over them. No atomics are
used: every rank must add the same numbers in the same order to sample the same token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import SamplingMetadata
from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.kernels.triton.slices import SLICE, read_slice, scaled

_COLUMNS = tl.constexpr(32)


def find_cutoffs(logits: Tensor, peaks: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Return the cutoffs [batch]. `peaks` is [batch, slices], each slice's highest logit."""
    batch_size, slices = peaks.shape
    gathered = logits.new_empty((batch_size, slices, SLICE.value))
    counts = torch.empty_like(peaks, dtype=torch.int32)
    tails = torch.empty_like(peaks)
    cutoffs = logits.new_empty(batch_size)
    shared = (metadata.rows, metadata.settings, peaks, gathered, counts, tails)
    shape = {"SLICES": slices, "BLOCK": power_of_two(slices)}
    launch(_gather, (batch_size, slices), logits, *shared, VOCAB=logits.shape[1], **shape)
    # Without `maxnreg`, ptxas spills here to fit more programs on an SM.
    launch(_search, (batch_size,), cutoffs, *shared, **shape, num_warps=16, maxnreg=128)
    return cutoffs


@triton.jit
def _read_settings(rows, settings, seq):
    at = settings + tl.load(rows + seq) * 4
    temperature, top_k = tl.load(at), tl.load(at + 1)
    top_p, min_p = tl.load(at + 2), tl.load(at + 3)
    filtered = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    return filtered, temperature, top_k, top_p, min_p


@triton.jit
def _gather(
    logits, rows, settings, peaks, gathered, counts, tails,
    VOCAB: tl.constexpr, SLICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    seq, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    filtered, temperature, top_k, top_p, min_p = _read_settings(rows, settings, seq)
    if filtered:
        each = tl.arange(0, BLOCK)
        maxima = tl.load(peaks + seq * SLICES + tl.minimum(each, SLICES - 1))
        best = scaled(tl.max(maxima, 0), temperature)
        floor = best + tl.log(min_p)
        # Every slice has a logit at or above the lowest maximum, so at least SLICES logits reach
        # it.
        by_count = tl.where(top_k <= SLICES, scaled(tl.min(maxima, 0), temperature), floor)
        # All logits below this bound together have less probability than top-p drops.
        by_mass = tl.where(top_p < 1, best + tl.log((1 - top_p) / (2 * VOCAB)), floor)
        bound = tl.maximum(floor, tl.where(top_k > 0, by_count, by_mass))

        scores = scaled(read_slice(logits, seq, part, VOCAB, SLICES)[1], temperature)
        kept = (scores >= bound) & (tl.abs(scores) < float("inf"))
        places = tl.cumsum(kept.to(tl.int32), 0)
        at = seq * SLICES + part
        tl.store(gathered + at * SLICE + places - 1, scores, kept)
        tl.store(counts + at, tl.max(places, 0))
        dropped = (scores >= floor) & (scores < bound)
        tl.store(tails + at, tl.sum(tl.where(dropped, tl.exp(scores - best), 0.0), 0))


@triton.jit
def _search(
    cutoffs, rows, settings, peaks, gathered, counts, tails,
    SLICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    seq = tl.program_id(0).to(tl.int64)
    filtered, temperature, top_k, top_p, _ = _read_settings(rows, settings, seq)
    cutoff = -float("inf")
    if filtered:
        each = tl.arange(0, BLOCK)
        at = seq * SLICES + each
        count = tl.load(counts + at, each < SLICES, other=0)
        best = tl.max(tl.load(peaks + at, each < SLICES, other=-float("inf")), 0)
        best = scaled(best, temperature)
        lists = gathered + at * SLICE
        max_count = tl.max(count, 0)

        mass, cutoff, _below = _weigh(lists, count, max_count, cutoff, best, True)
        if top_k > 0:
            cutoff = _bisect(lists, count, max_count, cutoff, best, top_k, False)
            mass = _weigh(lists, count, max_count, cutoff, best, True)[0]
        else:
            mass += tl.sum(tl.load(tails + at, each < SLICES, other=0.0), 0)
        if top_p < 1:
            cutoff = _bisect(lists, count, max_count, cutoff, best, top_p * mass, True)
    tl.store(cutoffs + seq, cutoff)


@triton.jit
def _bisect(lists, count, max_count, low, best, wanted, BY_MASS: tl.constexpr):
    """The highest logit from `low` up such that it and those above it weigh at least `wanted`.

    A logit weighs its unnormalized probability if `BY_MASS`, and otherwise 1.
    """
    high = best
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight, above, below = _weigh(lists, count, max_count, middle, best, BY_MASS)
        # Both ends move to actual logits, so the search ends when the logits run out, and not the
        # bits.
        enough = (weight >= wanted) & (weight > 0)
        low = tl.where(enough, above, low)
        high = tl.where(enough, high, below)
    return low


@triton.jit
def _weigh(lists, count, max_count, level, best, BY_MASS: tl.constexpr):
    """Return the weight of the logits from `level` up, their lowest, and the next one below."""
    weight = tl.zeros([count.shape[0], _COLUMNS], tl.float32)
    above, below = weight + float("inf"), weight - float("inf")
    for first in range(0, max_count, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)[None, :]
        live = column < count[:, None]
        scores = tl.load(lists[:, None] + column, live, other=-float("inf"))
        high = live & (scores >= level)
        weight += tl.where(high, tl.exp(scores - best) if BY_MASS else 1.0, 0.0)
        above = tl.where(high, tl.minimum(above, scores), above)
        below = tl.where(high, below, tl.maximum(below, scores))
    return tl.sum(weight), tl.min(above), tl.max(below)
