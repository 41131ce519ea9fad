"""`Shard`'s arithmetic for kernels. The rank is a run-time value, so all ranks share a variant."""

import triton
import triton.language as tl


@triton.jit
def held_below(end, rank, SHARDS: tl.constexpr):
    """`Shard.held_below`. For a negative `end`, the result is at most 0."""
    if SHARDS > 1:
        end = (end + (SHARDS - 1 - rank)) // SHARDS
    return end


@triton.jit
def last_held(last, rank, SHARDS: tl.constexpr):
    """The index among the held entries of the latest one up to `last`, or -1 if there is none."""
    if SHARDS > 1:
        last = held_below(last + 1, rank, SHARDS) - 1
    return last
