"""The operations that treat each token by itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape
from aioinfer.specs.mlp import Activation


class RMSNormShape(KernelShape, frozen=True, kw_only=True):
    size: int
    float32_weight: bool = False

    kernel = "add_rms_norm"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        weight = cases.normal(self.size, dtype=torch.float32 if self.float32_weight else None)
        for residual in None, cases.normal(3, self.size):
            yield from kernels.add_rms_norm(cases.normal(3, self.size), residual, weight, 1e-6)


class ActivationShape(KernelShape, frozen=True, kw_only=True):
    size: int
    activation: Activation

    kernel = "activate"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        inputs = 2 * self.size if self.activation.gated else self.size
        x = cases.normal(3, inputs, scale=4)  # large enough to be clamped
        yield kernels.activate(x, self.activation)
