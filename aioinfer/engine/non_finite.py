"""How far NaN can have spread through the prefix cache by the time that a step reports it.

In attention, a weight of zero times NaN is NaN. One bad token thus spoils the earlier tokens of its
chunk too. Their blocks entered the prefix cache when the step was scheduled, so sequences that were
admitted in that step, or in a later one, may have taken them.
"""

from collections.abc import Collection

from aioinfer.engine.sequence import Sequence


def find_spoiled(
    sources: Collection[Sequence], newcomers: Collection[Sequence], block_size: int
) -> dict[Sequence, int]:
    """Return the sequences whose work must be undone, each with its first doubtful block's column.

    `sources` have computed NaN in a step, and `newcomers` were admitted in that step or later.
    """
    spoiled = {each: each.first_written // block_size for each in sources}
    # A hash covers the whole prefix, so whoever shares a later block shares the first one too.
    columns = {x.block_hashes[at]: at for x, at in spoiled.items() if at < len(x.block_hashes)}
    for each in newcomers:
        if shared := [columns[hash] for hash in each.block_hashes if hash in columns]:
            spoiled[each] = min(shared[0], each.first_written // block_size)
    for each in newcomers:
        if each.parent in spoiled:  # whose prompt logprobs it needs with its first token
            spoiled.setdefault(each, each.first_written // block_size)
    return spoiled
