"""How one step's tokens are shared between decodes, long prompts and short prompts.

Decodes are paid for first. Two rules then keep a long prompt from delaying everything else. While
other sequences decode, all long prompts together get only what `PrefillPace` allows. And a long
prompt leaves up to half of the step to short prompts behind it that can finish in this step.
"""

from collections.abc import Iterable


class TokenBudget:
    def __init__(self, max_num_batched_tokens: int, block_size: int) -> None:
        self.num_tokens = max_num_batched_tokens
        """Tokens that the step can still take."""
        self.num_long_tokens = max_num_batched_tokens
        """A second limit, which applies only to the chunks of long prompts."""
        self._block_size = block_size
        self._num_reserved = 0
        self._is_for_short_prompts = False

    def allows(self, num_uncomputed: int, is_long: bool) -> bool:
        """Whether a prompt with `num_uncomputed` tokens left may have a chunk in this step."""
        if self._is_for_short_prompts and num_uncomputed > self.num_tokens:
            return False
        return not is_long or self.num_long_tokens > 0

    def max_chunk(self, is_long: bool) -> int:
        return min(self.num_tokens, self.num_long_tokens) if is_long else self.num_tokens

    def spend(self, num_tokens: int, is_long: bool = False) -> None:
        self.num_tokens -= num_tokens
        if is_long:
            self.num_long_tokens -= num_tokens

    def reserve_for_short_prompts(self, lengths: Iterable[int]) -> None:
        """Set aside tokens for as many of these prompts as fit whole in half of the budget."""
        limit = self.num_tokens // 2
        for length in lengths:
            if self._num_reserved + length <= limit:
                self._num_reserved += length
        self.num_tokens -= self._num_reserved

    def release_reserve(self) -> None:
        """Hand the reserved tokens out. Only prompts that finish in this step may take them."""
        if self._num_reserved:
            self.num_tokens += self._num_reserved
            self._num_reserved = 0
            self._is_for_short_prompts = True

    def end_after(self, num_tokens: int) -> None:
        """Give no prompt anything beyond the next `num_tokens`."""
        self.num_tokens = num_tokens

    def drop_remainder(self) -> None:
        """Forfeit less than a block, for which a new prompt would tie up all of its memory."""
        if self.num_tokens < self._block_size:
            self.num_tokens = 0
        if self.num_long_tokens < self._block_size:
            self.num_long_tokens = 0
