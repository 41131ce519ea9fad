"""The recurrence that Mamba-2, Gated DeltaNet and Kimi Delta Attention (KDA) share.

Each head has a state S of [value_dim, key_dim]. A token decays it, adds to it, and reads it:

    dt = softplus(dt + dt_bias)
    S  = exp(A dt) S
    S += outer(u, key)
    output = S @ query + D value

In Mamba-2, whose paper calls queries, keys and values C, B and x, `u = dt value`. Under the delta
rule, `u = sigmoid(beta) (value - S @ key)`: only what the state does not yet predict. There, keys
are first scaled to a length of 1, and queries to one of `key_dim ** -0.5`.

KDA is the delta rule with a key head for each head, and a decay for each column of S:

    S = S * exp(min_log_decay * sigmoid(-A (dt + dt_bias)))
"""

from typing import NamedTuple

from torch import Tensor

CONV_WIDTH = 4
"""The width of the convolution before the scan. A narrower one is padded with zeros in front."""
MAX_CONV_WIDTH = 10
"""The widest convolution that the kernels take."""
SHORT = 16
"""A sequence of up to this many tokens is scanned token by token, and can keep every state."""
L2_EPS = 1e-6


class ScanInputs(NamedTuple):
    """Tokens may lie at any stride. Consecutive heads share a key head."""

    queries: Tensor  # [tokens, key_heads, key_dim]
    keys: Tensor  # [tokens, key_heads, key_dim]
    values: Tensor  # [tokens, heads, value_dim]
    dt: Tensor  # [tokens, heads], or for KDA [tokens, heads * key_dim]
    dt_bias: Tensor  # float32, with the shape of a token's `dt`
    A: Tensor  # float32 [heads], negative
    D: Tensor | None = None  # float32 [heads]. Only without the delta rule
    beta: Tensor | None = None  # [tokens, heads]. If given, the delta rule applies
    min_log_decay: float | None = None  # negative. If given, the layer is KDA
