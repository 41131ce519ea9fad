"""The argument types of the kernel that pools each run of a few tokens into one cached entry.

Two caches take part. The compressed cache has the finished entries. The tail is a sliding window of
the latest tokens' inputs, from which an entry is computed when its last token arrives. Since both
are paged, chunking, prefix caching, offloading and rejected drafts need nothing more.
"""

from typing import NamedTuple

from msgspec import Struct
from torch import Tensor


class Pooling(Struct, frozen=True, kw_only=True):
    """How tokens become an entry: pooled, then normalised, then rotated as its first token is.

    A token's input is its values, then its gates if `gated`, then its cosines and its sines if
    `carries_rotation`.
    """

    size: int
    tokens_per_entry: int
    gated: bool = False
    """Whether each channel is weighted by a softmax of its gates, in place of a plain mean."""
    overlap: bool = False
    """Whether the previous entry's tokens are pooled too, as in DeepSeek V4.

    Values and gates then have `2 * size` channels each: the first half serves the next entry, and
    the second half the token's own.
    """
    norm_eps: float | None = None
    """The epsilon of an RMSNorm, if there is one."""
    rope_dim: int = 0
    rope_trailing: bool = False
    """Whether the last `rope_dim` values turn, in neighbouring pairs (DeepSeek V4's style).

    Otherwise the first do, in halves (NeoX style). Either way, values keep their places.
    """
    carries_rotation: bool = False
    """For M-RoPE, in which the rotation of an earlier token does not follow from its position."""

    @property
    def span(self) -> int:
        """The number of tokens that an entry is pooled from."""
        return self.tokens_per_entry * (2 if self.overlap else 1)

    @property
    def channels(self) -> int:
        """The number of a token's values, and of its gates."""
        return self.size * (2 if self.overlap else 1)

    @property
    def width(self) -> int:
        """The size of a token's input."""
        rotation = self.rope_dim if self.carries_rotation else 0
        return self.channels * (2 if self.gated else 1) + rotation


class CompressorWeights(NamedTuple):
    position_bias: Tensor | None = None
    """float32 [tokens_per_entry, channels], added to the gates. Given if `Pooling.gated`."""
    norm: Tensor | None = None
    """float32 [size]. Given if there is a `Pooling.norm_eps`."""
    cos_sin_cache: Tensor | None = None
    """float32 [positions, 2, rope_dim / 2]. Given if entries turn and inputs carry no rotation."""
