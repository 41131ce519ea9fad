"""The step from one block to the next in a model with hyper-connections."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights
from aioinfer.kernels.shapes import KernelShape


class HyperConnectionShape(KernelShape, frozen=True, kw_only=True):
    size: int
    spec: HyperConnectionSpec

    kernel = "hyper_connect"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        weights = self.weights(cases)
        # In a large step, each program loops over many tiles of the hidden size.
        for tokens in (3, 1030) if cases.pipelined else (3,):
            x = cases.normal(tokens, self.spec.streams, self.size)
            residual = None
            for _ in range(2):
                x, residual = kernels.hyper_connect(x, residual, weights, self.spec)
                yield from (x.clone(), residual.values.flatten(1), residual.gates.flatten(1))
                x = cases.normal(tokens, self.size)

    def weights(self, cases: Cases) -> HyperConnectionWeights:
        gates = self.spec.gates
        inputs = self.spec.streams * self.size
        return HyperConnectionWeights(
            projection=cases.normal(gates, inputs, dtype=torch.float32, scale=inputs**-0.5),
            scale=cases.normal(gates, dtype=torch.float32),
            bias=cases.normal(gates, dtype=torch.float32),
            norm=cases.normal(self.size),
        )
