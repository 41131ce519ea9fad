"""Groups a step's tokens by adapter, on the device, once for all layers.

A job is the work of one program: up to `TOKENS` tokens of one adapter slot, from anywhere in the
batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import launch, power_of_two

TOKENS = tl.constexpr(32)
_FIELDS = tl.constexpr(TOKENS.value + 4)  # a job's tokens, then its slot, rank and token count


def group_tokens(slots: Tensor, ranks: Tensor) -> Tensor:
    """Return [jobs, fields], with room for any batch of this shape. Spare jobs have rank 0."""
    tokens = len(slots)
    used = min(tokens, len(ranks))
    jobs = slots.new_empty((used + (tokens - used) // TOKENS.value, _FIELDS.value))
    bins = max(8, power_of_two(len(ranks)))
    launch(
        _group_tokens, (len(ranks),), slots, ranks, jobs, tokens, len(jobs),
        BINS=bins, COUNTED=4096 // bins, BLOCK=512,
    )  # fmt: skip
    return jobs


@triton.jit
def read_job(jobs, index):
    """Return a job's slot, rank, tokens, and mask of real tokens. No load depends on another."""
    job = jobs + index * _FIELDS
    row = tl.arange(0, TOKENS)
    slot, rank, count = tl.load(job + TOKENS), tl.load(job + TOKENS + 1), tl.load(job + TOKENS + 2)
    return slot.to(tl.int64), rank, tl.load(job + row).to(tl.int64), row < count


@triton.jit(
    do_not_specialize=["tokens", "max_jobs"], do_not_specialize_on_alignment=["slots", "ranks"]
)
def _group_tokens(
    slots, ranks, jobs, tokens, max_jobs,
    BINS: tl.constexpr, COUNTED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program writes one slot's jobs. It counts all slots' tokens to find where they go."""
    slot, bins = tl.program_id(0), tl.arange(0, BINS)
    hits = tl.zeros([COUNTED, BINS], tl.int32)
    for base in range(0, tokens, COUNTED):
        offs = base + tl.arange(0, COUNTED)
        hits += (tl.load(slots + offs, offs < tokens, other=-1)[:, None] == bins).to(tl.int32)
    counts = tl.sum(hits, 0)
    count = tl.sum(tl.where(bins == slot, counts, 0), 0)
    first = tl.sum(tl.where(bins < slot, tl.cdiv(counts, TOKENS), 0), 0)
    slot_jobs = jobs + first * _FIELDS

    placed = 0
    for base in range(0, tl.where(count > 0, tokens, 0), BLOCK):
        token = base + tl.arange(0, BLOCK)
        in_slot = tl.load(slots + token, token < tokens, other=-1) == slot
        place = placed + tl.cumsum(in_slot.to(tl.int32), 0) - 1
        tl.store(slot_jobs + place // TOKENS * _FIELDS + place % TOKENS, token, in_slot)
        placed += tl.sum(in_slot.to(tl.int32), 0)

    rank = tl.load(ranks + slot)
    is_last = slot == tl.num_programs(0) - 1  # the last program also writes the spare jobs
    written = tl.where(is_last, max_jobs - first, tl.cdiv(count, TOKENS))
    for base in range(0, written, BLOCK):
        job = base + tl.arange(0, BLOCK)
        held = tl.minimum(count - job * TOKENS, TOKENS)
        header = slot_jobs + job * _FIELDS + TOKENS
        tl.store(header, slot, job < written)
        tl.store(header + 1, tl.where(held > 0, rank, 0), job < written)
        tl.store(header + 2, held, job < written)
