"""The argument types of the kernel that embeds each token's hashed n-grams (Qwen4).

For each n from 2 up, the last n tokens are multiplied by a constant each, and combined by XOR. Each
head of that n takes the result modulo a prime of its own, which gives a row in its part of a table.
Tokens before the sequence's start, or before an end-of-text token, count as that token.
"""

from typing import Literal, NamedTuple

from torch import Tensor

TableFormat = Literal["dense", "float8", "nvfp4"]
NVFP4_GROUP = 16


class NgramHash(NamedTuple):
    multipliers: Tensor  # int64 [the longest n], from the latest token back
    primes: Tensor  # int64 [heads]: first the heads of bigrams, then those of trigrams, and so on
    offsets: Tensor  # int64 [heads]: each head's first row, minus the first row that the rank holds
    eos_token_id: int


class NgramTable(NamedTuple):
    """A rank's rows of the table. `values` and `group_scales` may lie in mapped host memory."""

    values: Tensor
    """[rows, size] of floats, the same of e4m3, or uint8 [rows, size / 2] of pairs of e2m1."""
    scale: Tensor | None = None
    """float32 [1], for a quantized table."""
    group_scales: Tensor | None = None
    """e4m3 [rows, size / 16], for NVFP4."""

    @property
    def size(self) -> int:
        return self.values.shape[1] * (1 if self.group_scales is None else 2)
