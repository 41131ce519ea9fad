"""What the kernels of latent attention (MLA) and of its sparse indexer (DSA) take and return.

A layer's cache is [slots, latent_dim + rope_dim]. All heads read that entry as their key, and its
first `latent_dim` values as their value. An indexer's cache has the same layout.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_EXPANDED_BYTES = 256 << 20
"""The most scratch memory that a GPU fills with the keys and values of long prompts."""


class HeadSizes(NamedTuple):
    """The sizes of a rank's latent attention."""

    heads: int
    latent: int
    nope: int
    rope: int
    value: int

    @property
    def expanded(self) -> int:
        """The values that one token's keys and values have, over all heads, once expanded."""
        return self.heads * (self.nope + self.value) + self.rope

    @property
    def min_expanded_tokens(self) -> int:
        """The new tokens from which a GPU expands a sequence's latents: 256 for DeepSeek.

        They save one and a half times the multiply-adds that the expansion costs.
        """
        saved = max(1, 2 * self.latent - self.nope - self.value)
        return max(128, 3 * self.latent * (self.nope + self.value) // (2 * saved))


class Parts(NamedTuple):
    """Queries [tokens, heads, size] or keys [tokens, size], as views whose last stride is 1."""

    nope: Tensor
    """The values that have no positional encoding."""
    rope: Tensor


class AttendLatent(Protocol):
    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float,
        latent_dim: int,
        selected: Tensor | None = None,
        kv_b_proj: Tensor | None = None,
    ) -> Tensor:
        """From [tokens, heads, latent_dim + rope_dim] to [tokens, heads, latent_dim], causally.

        With `selected`, which a `Select` made, a token attends to those positions alone.

        `kv_b_proj` is contiguous [heads, nope_dim + value_dim, latent_dim], and makes each head's
        key and value of a latent. With it, queries are not absorbed but [tokens, heads, nope_dim +
        rope_dim], and the result is [tokens, heads, value_dim].
        """


class Select(Protocol):
    def __call__(self, queries: Tensor, weights: Tensor, cache: Tensor, top_k: int) -> Tensor:
        """The positions, up to its own, that each token scores highest: int32 [tokens, top_k].

        A key's score is the sum over heads of `weights` (float32 [tokens, heads]) times the ReLU
        of its product with the query. Positions ascend, and the later of equals is chosen. A token
        that has too few gets 0, 1, 2 and so on, of which attention reads none past its own.
        """
