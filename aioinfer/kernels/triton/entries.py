"""Finds a token's sequence, and where that sequence's entries lie in a compressed cache."""

import triton
import triton.language as tl


@triton.jit
def row_of(token, rows, starts, sequences):
    """The block table's row for a token that is not padding."""
    ended = 0
    for base in range(0, sequences, 1024):
        index = base + tl.arange(0, 1024)
        ends = tl.load(starts + 1 + index, index < sequences, other=token + 1)
        ended += tl.sum((ends <= token).to(tl.int32), 0)
    return tl.load(rows + ended).to(tl.int64)


@triton.jit
def entry_slots_of(
    blocks, entries, block_bits, RATIO: tl.constexpr, shard=0, SHARDS: tl.constexpr = 1
):
    """`Batch.entry_slots`, given a sequence's row of the block table and `tokens_per_entry`."""
    per_block = tl.maximum((1 << block_bits) // (RATIO * SHARDS), 1)
    among_all = entries * SHARDS + shard if SHARDS > 1 else entries
    block = tl.load(blocks + ((among_all * RATIO + (RATIO - 1)) >> block_bits))
    return (block * per_block + (entries & (per_block - 1))).to(tl.int64)
