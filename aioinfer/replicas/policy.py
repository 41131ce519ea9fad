"""Cache-aware routing: which replica a prompt goes to.

Rank 0 remembers what it sent where, as far back as each replica's cache can hold. It is never told
of evictions, since a stale belief costs only the prefill that another replica would have cost too.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from aioinfer.multimodal.crops import ImageSpan
from aioinfer.specs.messages import Limits

_AS_BUSY = 1.25  # up to so many times the sequences. It is then a matter of whose turn it is
# A replica is much busier if it has so many times the sequences of the idlest, and the slack more.
_BUSIER = 1.5
_CONVERSATION_SLACK = 16
_SHARED_SLACK = 1  # for a prefix that several prompts branch from, which is worth a second copy
_BRANCHES_PER_COPY = 8  # after which it gets one, however idle its holders are


class CacheAwarePolicy:
    def __init__(self, replicas: int, limits: Limits, has_prefix_cache: bool) -> None:
        self._block_size = limits.block_size
        pages = max(limits.blocks, limits.host_pages) * has_prefix_cache
        self._capacity = pages * limits.groups[0].blocks_per_page
        self._blocks: list[OrderedDict[int, int]] = [OrderedDict() for _ in range(replicas)]
        """By hash, least recently used first: how many prompts' longest match ended there."""
        self._routed = [0] * replicas

    def hashes(self, key: object, prompt: list[int], images: Sequence[ImageSpan]) -> list[int]:
        """One for each full block, which stands for all up to its end."""
        size, tokens, hashes = self._block_size, array("i", prompt), []
        digests: dict[int, tuple[bytes, ...]] = {}
        for span in images:
            digests[span.start // size] = *digests.get(span.start // size, ()), span.crop.digest
        parent = hash(key)
        for block in range(min(len(prompt) // size, self._capacity)):
            content = tokens[block * size : (block + 1) * size].tobytes()
            hashes.append(parent := hash((parent, content, digests.get(block))))
        return hashes

    def choose(self, hashes: list[int], loads: Mapping[int, int]) -> int:
        """`loads` has the sequences of each replica that may be chosen."""

        def idlest(replicas: Sequence[int]) -> int:
            most = _AS_BUSY * min(loads[each] for each in replicas)
            return min((x for x in replicas if loads[x] <= most), key=self._routed.__getitem__)

        matches = {each: self._longest_match(each, hashes) for each in loads}
        chosen, longest = idlest(list(loads)), max(matches.values())
        if longest:
            holders = [each for each in loads if matches[each] == longest]
            branches = sum(self._blocks[each][hashes[longest - 1]] for each in holders)
            slack = _SHARED_SLACK if branches else _CONVERSATION_SLACK
            is_much_busier = loads[idlest(holders)] > _BUSIER * loads[chosen] + slack
            if not is_much_busier and branches < _BRANCHES_PER_COPY * len(holders):
                chosen = idlest(holders)
        self._remember(chosen, hashes)
        if longest:
            self._blocks[chosen][hashes[longest - 1]] += 1
        return chosen

    def forget(self, replica: int) -> None:
        self._blocks[replica].clear()

    def _longest_match(self, replica: int, hashes: list[int]) -> int:
        blocks = self._blocks[replica]
        return bisect_left(hashes, True, key=lambda block: block not in blocks)

    def _remember(self, replica: int, hashes: list[int]) -> None:
        """A prompt's end is forgotten before its start, so what is left is always a prefix."""
        blocks = self._blocks[replica]
        for block in reversed(hashes):
            blocks[block] = blocks.pop(block, 0)
        while len(blocks) > self._capacity:
            blocks.popitem(last=False)
        self._routed[replica] += 1
