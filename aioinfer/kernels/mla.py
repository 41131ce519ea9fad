"""The argument types of the kernels for latent attention (MLA) and its sparse indexer (DSA).

A layer's cache is [slots, latent_dim + rope_dim]. All heads read that entry as their key, and its
first `latent_dim` values as their value. An indexer's cache has the same layout.

An indexer's cache may be compressed, with one key for each `Batch.tokens_per_entry` tokens.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from aioinfer.kernels.batch import Batch

MAX_EXPANDED_BYTES = 256 << 20
"""The limit on the scratch memory for the expanded keys and values of long prompts."""


class HeadSizes(NamedTuple):
    """The sizes of a rank's latent attention."""

    heads: int
    latent: int
    nope: int
    rope: int
    value: int

    @property
    def expanded(self) -> int:
        """The number of elements in one token's expanded keys and values, over all heads."""
        return self.heads * (self.nope + self.value) + self.rope

    @property
    def min_expanded_tokens(self) -> int:
        """The fewest new tokens for which a GPU expands a sequence's latents: 256 for DeepSeek.

        With this many, expanding saves 1.5 times the multiply-adds that it costs.
        """
        saved = max(1, 2 * self.latent - self.nope - self.value)
        return max(128, 3 * self.latent * (self.nope + self.value) // (2 * saved))


class Parts(NamedTuple):
    """Queries [tokens, heads, size] or keys [tokens, size], as views whose last stride is 1."""

    nope: Tensor
    """The part without positional encoding."""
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
        lse: Tensor | None = None,
    ) -> Tensor:
        """Attend causally: [tokens, heads, latent_dim + rope_dim] to [tokens, heads, latent_dim].

        With `selected`, the result of a `Select`, each token attends only to those positions.

        `kv_b_proj` is contiguous [heads, nope_dim + value_dim, latent_dim], and projects a latent
        to each head's key and value. If it is given, the queries are the unabsorbed [tokens, heads,
        nope_dim + rope_dim], and the result is [tokens, heads, value_dim].

        `lse` is for a sharded batch, as in `Attend`.
        """


class Select(Protocol):
    def __call__(
        self, queries: Tensor, weights: Tensor, cache: Tensor, top_k: int, *, expand: bool = False
    ) -> Tensor:
        """Return the positions of the best entries that each token sees: int32 [tokens, top_k].

        A key's score is the sum over heads of `weights` (float32 [tokens, heads]) times the ReLU of
        its product with the query. Positions ascend, and the later position wins a tie. A token
        with fewer than `top_k` keys gets 0, 1, 2 and so on, and attention ignores the positions
        past its own.

        With `expand`, the result lists the chosen entries' tokens instead, and then those of the
        unfinished entry: [tokens, `selection_size(top_k, tokens_per_entry)`].

        A sharded batch takes no `expand`. Its result is the best entries of the rank's shard, as
        int64 candidates that sort like (score, entry): the entry is the low half, and the high half
        is an integer that sorts like the score. The top k of all shards' candidates are the entries
        that an unsharded batch selects. Attention to a shard takes them in any order.
        """


def selection_size(top_k: int, tokens_per_entry: int) -> int:
    """The most tokens in `top_k` entries and an unfinished one."""
    return (top_k + 1) * tokens_per_entry - 1


def expand_entries(selected: Tensor, batch: Batch) -> Tensor:
    """From a `Select`'s result without `expand` to its result with it."""
    ratio = batch.tokens_per_entry
    unfinished = ((batch.positions[:, None] + 1) // ratio).clamp(min=selected.shape[1])
    offsets = torch.arange(ratio, dtype=torch.int32, device=selected.device)
    positions = torch.cat([selected, unfinished], 1)[..., None] * ratio + offsets
    return positions.flatten(1)[:, :-1].contiguous()
