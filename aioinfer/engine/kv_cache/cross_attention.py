"""One sequence's block table for cross-attention, as in Whisper's decoder."""

from aioinfer.engine.kv_cache.groups import BlockTable


class CrossAttentionTable(BlockTable):
    """The keys and values of an encoder's output: a fixed number of blocks, written once.

    The step that computes the sequence's first token writes the blocks, so a sequence has no prefix
    hit. The blocks are never cached or offloaded. They are many times as large as the encoder's
    output, which the encoder cache keeps for a clip that is decoded again.
    """

    @property
    def capacity(self) -> int:
        return self._limits.max_length

    def longest_hit(self, max_blocks: int) -> int:
        return 0

    def missing(self, start: int, end: int) -> int:
        return self._limits.peak_blocks(self._group, end) - self._end

    def cache_full_blocks(self, full: int) -> None:
        pass
