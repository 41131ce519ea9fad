"""Cache-aware routing: which replica a prompt goes to.

Rank 0 remembers what it sent where, as far back as each replica's cache can hold. It is never told
of evictions, since a stale belief costs only the prefill that another replica would have cost too.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from aioinfer.multimodal.crops import MediaSpan
from aioinfer.specs.messages import Limits

_AS_IDLE = 1.25
"""Replicas with up to this many times the idlest one's sequences count as idle, and take turns."""
_MUCH_BUSIER = 1.5
"""A replica is passed over if it has this many times the idlest one's sequences, plus a slack."""
_CONVERSATION_SLACK = 16
_SHARED_SLACK = 1
"""The slack for a prefix that several prompts branch from, which is worth a second copy."""
_BRANCHES_PER_COPY = 8
"""A prefix that has this many branches for each copy gets another, however idle its holders are."""


class CacheAwarePolicy:
    def __init__(self, replicas: int, limits: Limits, has_prefix_cache: bool) -> None:
        self._block_size = limits.block_size
        pages = max(limits.blocks, limits.host_pages) if has_prefix_cache else 0
        self._capacity = pages * limits.groups[0].blocks_per_page
        self._blocks: list[OrderedDict[int, int]] = [OrderedDict() for _ in range(replicas)]
        """For each replica, its blocks' hashes, least recently used first. The value counts the
        prompts whose longest match ended at that block."""
        self._routed = [0] * replicas

    def hashes(self, key: object, prompt: list[int], media: Sequence[MediaSpan]) -> list[int]:
        """Return a hash for each full block, which covers the whole prefix up to its end."""
        size = self._block_size
        tokens = array("i", prompt)
        hashes = []
        digests: dict[int, tuple[bytes, ...]] = {}
        for span in media:
            digests[span.start // size] = *digests.get(span.start // size, ()), span.crop.digest
        parent = hash(key)
        for block in range(min(len(prompt) // size, self._capacity)):
            content = tokens[block * size : (block + 1) * size].tobytes()
            hashes.append(parent := hash((parent, content, digests.get(block))))
        return hashes

    def choose(self, hashes: list[int], loads: Mapping[int, int]) -> int:
        """`loads` counts the sequences on each replica that may be chosen."""

        def idlest(replicas: Sequence[int]) -> int:
            limit = _AS_IDLE * min(loads[each] for each in replicas)
            return min((x for x in replicas if loads[x] <= limit), key=self._routed.__getitem__)

        matches = {each: self._longest_match(each, hashes) for each in loads}
        chosen = idlest(list(loads))
        longest = max(matches.values())
        if longest:
            holders = [each for each in loads if matches[each] == longest]
            branches = sum(self._blocks[each][hashes[longest - 1]] for each in holders)
            slack = _SHARED_SLACK if branches else _CONVERSATION_SLACK
            is_much_busier = loads[idlest(holders)] > _MUCH_BUSIER * loads[chosen] + slack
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
