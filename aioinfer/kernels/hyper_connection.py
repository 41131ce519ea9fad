"""Manifold-constrained hyper-connections (mHC), which replace a residual by several streams.

Before each block, a token's streams are flattened, normalised and projected to three sets of gates:

    pre  = sigmoid(...) + eps        [streams]           the block's input is `pre @ streams`
    post = 2 sigmoid(...)            [streams]
    comb = sinkhorn(softmax(...))    [streams, streams]

After the block, `streams = outer(post, output) + comb.T @ streams`. As with an ordinary residual,
that update is left to the next block's kernel, which has to read the streams anyway.
"""

from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor


class HyperConnectionSpec(Struct, frozen=True, kw_only=True):
    streams: int
    sinkhorn_iterations: int
    eps: float
    """`hc_eps`, which keeps the gates and Sinkhorn's denominators above zero."""
    norm_eps: float

    @property
    def gates(self) -> int:
        """The number of gates of a token: `pre`, `post` and `comb`."""
        return (2 + self.streams) * self.streams


class HyperConnectionWeights(NamedTuple):
    projection: Tensor  # float32 [gates, streams * hidden]
    scale: Tensor  # float32 [gates], which multiplies the projection's outputs
    bias: Tensor  # float32 [gates]
    norm: Tensor  # [hidden], the weight of the RMSNorm of the block's input


class Streams(NamedTuple):
    """The residual streams before a block, and the gates that add the block's output to them."""

    values: Tensor  # [tokens, streams, hidden]
    gates: Tensor  # float32 [tokens, 1 + streams, streams]: `post`, and then the rows of `comb`

    def plus(self, output: Tensor) -> Tensor:
        """The streams after the block, as [tokens, streams, hidden]."""
        gates = self.gates.to(output.dtype).transpose(1, 2)
        return torch.bmm(gates[..., 1:], self.values).addcmul_(gates[..., :1], output[:, None])
