"""Candidates for a linear layer's matmul: cuBLAS, Triton, or a choice by the step's size."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.candidates.base import Candidates, Knob, Settings, input_sets, tuned_name
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.shapes.products import DenseProductShape, QuantizedProductShape
from aioinfer.kernels.table import Candidate
from aioinfer.kernels.triton import matrices

_SMALL_STEPS = ("1", "16", "64")  # in tokens
_LARGE_STEPS = ("512", "2048")


class DenseProductCandidates(Candidates):
    """cuBLAS is the default and the reference. Tuning may give small steps to Triton."""

    shape: DenseProductShape

    def defaults(self) -> list[Candidate]:
        return [Candidate("cublas", F.linear)]

    def knobs(self) -> list[Knob]:
        # Triton multiplies float32 without tensor cores.
        if self.target.dtype == torch.float32:
            return []
        return [Knob("triton_up_to", ("16", "64"), _SMALL_STEPS)]

    def with_settings(self, settings: Settings) -> Candidate:
        max_tokens = int(settings["triton_up_to"])
        in_triton = self.target.triton.multiply

        def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return (in_triton if len(x) <= max_tokens else F.linear)(x, weight, bias)

        return Candidate(tuned_name(settings), multiply)

    def timed_calls(
        self, step: str, function: Callable[..., Any], cases: Cases
    ) -> list[Callable[[], object]]:
        weight = cases.weight(None, self.shape.outputs, self.shape.inputs)
        return _products(function, cases.normal(int(step), self.shape.inputs), weight, cases)


class QuantizedProductCandidates(Candidates):
    """The default sends large steps to cuBLAS. If that fails its check, Triton takes them too."""

    shape: QuantizedProductShape

    def defaults(self) -> list[Candidate]:
        first, reference = super().defaults()
        triton_only = Candidate("triton without cublas", matrices.multiply_without_cublas)
        return [first, triton_only, reference]

    def knobs(self) -> list[Knob]:
        # Where inputs are quantized too, the two paths differ by more than 16-bit rounding.
        rounds_inputs = self.shape.layout.kind == "float8" or self.shape.layout.float4_inputs
        if rounds_inputs or self.target.dtype == torch.float32:
            return []
        return [Knob("cublas", ("off",), _LARGE_STEPS)]

    def with_settings(self, settings: Settings) -> Candidate:
        return Candidate(tuned_name(settings), matrices.multiply_without_cublas)

    def timed_calls(
        self, step: str, function: Callable[..., Any], cases: Cases
    ) -> list[Callable[[], object]]:
        shape = self.shape
        weight = cases.weight(shape.layout, shape.outputs, shape.inputs)
        return _products(function, cases.normal(int(step), shape.inputs), weight, cases)


def _products(
    multiply: Callable[..., Any], x: Tensor, weight: Weight, cases: Cases
) -> list[Callable[[], object]]:
    copies = input_sets(cases, weight.nbytes)
    return [partial(multiply, x, deepcopy(weight), None) for _ in range(copies)]
