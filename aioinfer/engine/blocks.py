"""The KV cache's blocks: who holds them, and which known prefixes they still contain."""

from collections import OrderedDict

from xxhash import xxh3_128_intdigest

from aioinfer.engine.sequence import Sequence


class BlockPool:
    """Steps run in the order they are scheduled. So a block can be shared as soon as the step
    that fills it is scheduled, and reused while a step that reads it is still in flight.
    """

    def __init__(self, blocks: int, block_size: int, secret: int = 0) -> None:
        self.size = blocks
        self._block_size = block_size
        self._secret = secret  # with a known seed, xxh3 collisions can be prepared
        self._holders = [0] * blocks
        # Handed out first, and last freed first, so that a CPU's cache touches few pages.
        self._blank = list(reversed(range(blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[int, int] = {}
        self._hash_of: dict[int, int] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.size if self.size else 0

    def admit(self, sequence: Sequence) -> int | None:
        """Give it blocks for all its tokens, and return how many are cached. None: no room."""
        if not self.size:  # an encoder's
            return 0
        shared = self._cached_prefix(sequence) if sequence.reads_cache else []
        missing = -(-len(sequence.tokens) // self._block_size) - len(shared)
        if missing + sum(self._holders[block] == 0 for block in shared) > self.free:
            return None
        for block in shared:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        sequence.blocks = shared + [self._take() for _ in range(missing)]
        sequence.published = len(shared)
        return len(shared) * self._block_size

    def grow(self, sequence: Sequence) -> None:
        sequence.blocks.append(self._take())

    def publish(self, sequence: Sequence) -> None:
        """Offer the prefix cache each block whose tokens are all confirmed and scheduled."""
        full = min(sequence.scheduled, len(sequence.tokens)) // self._block_size
        for index in range(sequence.published, min(full, len(sequence.blocks))):
            block, digest = sequence.blocks[index], self._hash(sequence, index)
            if self._block_of.setdefault(digest, block) == block:
                self._hash_of[block] = digest
            sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for block in reversed(sequence.blocks):  # a prefix outlasts its continuations
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)
        sequence.blocks = []

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        return block

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks = []
        # The last token is always computed, for its logits.
        for index in range((len(sequence.tokens) - 1) // self._block_size):
            block = self._block_of.get(self._hash(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _hash(self, sequence: Sequence, index: int) -> int:
        """Stands for the sequence's key and all its tokens to the end of that block."""
        hashes, size = sequence.block_hashes, self._block_size
        while (known := len(hashes)) <= index:
            parent = hashes[-1] if hashes else xxh3_128_intdigest(sequence.cache_key, self._secret)
            tokens = sequence.tokens[known * size : (known + 1) * size]
            hashes.append(xxh3_128_intdigest(parent.to_bytes(16) + tokens.tobytes(), self._secret))
        return hashes[index]
