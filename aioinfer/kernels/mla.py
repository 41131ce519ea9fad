"""What the kernels of latent attention (MLA) and of its sparse indexer (DSA) take and return.

A layer's cache is [slots, latent_dim + rope_dim]. All heads read that entry as their key, and its
first `latent_dim` values as their value. An indexer's cache has the same layout.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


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
    ) -> Tensor:
        """From [tokens, heads, latent_dim + rope_dim] to [tokens, heads, latent_dim], causally.

        With `selected`, which a `Select` made, a token attends to those positions alone.
        """


class Select(Protocol):
    def __call__(self, queries: Tensor, weights: Tensor, cache: Tensor, top_k: int) -> Tensor:
        """The positions, up to its own, that each token scores highest: int32 [tokens, top_k].

        A key's score is the sum over heads of `weights` (float32 [tokens, heads]) times the ReLU
        of its product with the query. Positions ascend, and the later of equals is chosen. A token
        that has too few gets 0, 1, 2 and so on, of which attention reads none past its own.
        """
