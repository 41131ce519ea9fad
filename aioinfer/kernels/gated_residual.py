"""The argument types of the kernels for Qwen4's gated residual, which has several streams.

A block reads the mean of the normalised streams, with a gate for each channel of each stream. The
block's output is added to every stream, with one gate for each. All gates come from one low-rank
projection of the normalised streams.
"""

from typing import NamedTuple

from torch import Tensor


class Injection(NamedTuple):
    """A block's output that has not been added to the streams yet. The next norm adds it."""

    output: Tensor  # [tokens, hidden]
    logits: Tensor  # [tokens, streams]. Tokens may lie at any stride

    def into(self, streams: Tensor) -> Tensor:
        """The streams [tokens, streams, hidden] with the output added."""
        gates = (self.logits.float() / streams.shape[1]).sigmoid_().mul_(2)
        return (gates[..., None] * self.output[:, None]).add_(streams).to(streams.dtype)
