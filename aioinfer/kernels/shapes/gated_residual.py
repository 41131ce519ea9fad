"""The kernels of Qwen4's gated residual."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.shapes import KernelShape


class InjectAndNormShape(KernelShape, frozen=True, kw_only=True):
    streams: int
    size: int

    kernel = "inject_and_norm"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        weight = cases.normal(self.streams, self.size, dtype=torch.float32)
        logits = cases.normal(3, 5 + self.streams, scale=self.streams)[:, 5:]
        for injection in None, Injection(cases.normal(3, self.size), logits):
            streams = cases.normal(3, self.streams, self.size)
            yield from kernels.inject_and_norm(streams, injection, weight, 1e-6)


class MixStreamsShape(KernelShape, frozen=True, kw_only=True):
    streams: int
    size: int
    rank: int
    stride: int
    """The stride between two tokens' low-rank projections."""

    kernel = "mix_streams"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        weight = cases.normal(self.streams * self.size, self.rank, scale=2 * self.rank**-0.5)
        for tokens in 19, 65:  # a step whose product is fused, and one whose product is not
            low_rank = cases.normal(tokens, self.stride, scale=self.streams)[:, : self.rank]
            normed = cases.normal(tokens, self.streams, self.size)
            yield kernels.mix_streams(normed, low_rank, weight)
