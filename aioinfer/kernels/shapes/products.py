"""Products with dense and quantized weights, and with experts.

Sizes are run-time values in Triton, so small synthetic matrices run the same compiled code as the
model's own. cuBLAS picks its kernel by the sizes, so a GPU checks the real sizes too.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import ExpertWeights, Layout, Weight, stack_experts
from aioinfer.kernels.shapes import KernelShape
from aioinfer.specs.mlp import Activation, Routing

_ROWS = (3, 40, 70)  # one for each size of tile
_LARGE_STEP = 515  # enough rows for cuBLAS, and a number that needs padding
_FEW_OUTPUTS = 80
_FEW_INPUTS = 256
_DEEP = 6 * 256  # inputs for six steps of the deepest tile
_MAX_SPLITS = 16  # programs that share a row's inputs
_DISTINCT_EXPERTS = 7  # the other experts are copies, since making weights is slow
_FLOAT8_SUMS = 2e-2  # an H100 adds 8-bit products with about 14 bits
# The worst error of rounding the activation's output to FP8, which no choice of inputs avoids.
_FLOAT8_ROUNDING = 2**-4


class DenseProductShape(KernelShape, frozen=True, kw_only=True):
    outputs: int
    inputs: int
    bias: bool = False

    kernel = "multiply"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        weight = cases.weight(None, self.outputs, self.inputs)
        bias = cases.normal(self.outputs) if self.bias else None
        for rows in _ROWS:
            yield kernels.multiply(cases.normal(rows, self.inputs), weight, bias)


class QuantizedProductShape(KernelShape, frozen=True, kw_only=True):
    layout: Layout
    outputs: int = _FEW_OUTPUTS
    inputs: int = _FEW_INPUTS
    bias: bool = False

    kernel = "multiply"

    @property
    def min_tolerance(self) -> float:
        return _FLOAT8_SUMS if self.layout.kind == "float8" else 0.0

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        # With few inputs, one program takes a whole row, and adds the bias itself.
        sizes = [(_FEW_OUTPUTS, _FEW_INPUTS)]
        if cases.pipelined:
            sizes += [(_FEW_OUTPUTS, _MAX_SPLITS * _DEEP), (self.outputs, self.inputs)]
        for outputs, inputs in dict.fromkeys(sizes):
            weight = cases.quantized(self.layout, outputs, inputs, reordered=True)
            bias = cases.normal(outputs) if self.bias else None
            for rows in *_ROWS, _LARGE_STEP:
                yield kernels.multiply(cases.coarse(rows, inputs, self.layout), weight, bias)


def product_shape(layout: Layout | None, outputs: int, inputs: int, bias: bool) -> KernelShape:
    if layout is None:
        return DenseProductShape(outputs=outputs, inputs=inputs, bias=bias)
    return QuantizedProductShape(layout=layout, outputs=outputs, inputs=inputs, bias=bias)


class RouteShape(KernelShape, frozen=True, kw_only=True):
    experts: int
    routing: Routing
    bias: bool = False
    expert_scales: bool = False
    float32_logits: bool = False
    hashed: bool = False

    kernel = "route"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        logits = cases.untied(5, self.experts)
        bias, scales = (cases.normal(self.experts, dtype=torch.float32) for _ in range(2))
        yield from kernels.route(
            logits.float() if self.float32_logits else logits,
            self.routing,
            bias if self.bias else None,
            scales if self.expert_scales else None,
            cases.untied(5, self.experts).topk(self.routing.top_k)[1].int()
            if self.hashed
            else None,
        )


class FusedMoEShape(KernelShape, frozen=True, kw_only=True):
    experts: int
    top_k: int
    activation: Activation
    layout: Layout | None = None
    down_layout: Layout | Literal["same"] | None = "same"
    gate_up_bias: bool = False
    down_bias: bool = False

    kernel = "fused_moe"

    @property
    def min_tolerance(self) -> float:
        gate_up, down = (layout and layout.kind == "float8" for layout in self._layouts)
        if down:
            return _FLOAT8_SUMS + _FLOAT8_ROUNDING
        return 2 * _FLOAT8_SUMS if gate_up else 0.0

    @property
    def _layouts(self) -> tuple[Layout | None, Layout | None]:
        return self.layout, self.layout if self.down_layout == "same" else self.down_layout

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        if not cases.pipelined:
            yield from self._moe_results(kernels, cases, 64, 32)
            return
        # Give each of the two products many inputs in turn. With fewer experts, a product's inputs
        # are split more, so it needs more of them.
        deep = _DEEP * min(_MAX_SPLITS, max(1, 128 // self.experts))
        yield from self._moe_results(kernels, cases, deep, 256)
        yield from self._moe_results(kernels, cases, 256, deep)

    def _moe_results(
        self, kernels: Kernels, cases: Cases, hidden: int, size: int
    ) -> Iterator[Tensor]:
        inner = 2 * size if self.activation.gated else size
        gate_up_layout, down_layout = self._layouts
        experts = ExpertWeights(
            self._stack(cases, gate_up_layout, inner, hidden),
            self._stack(cases, down_layout, hidden, size),
            cases.normal(self.experts, inner) if self.gate_up_bias else None,
            cases.normal(self.experts, hidden) if self.down_bias else None,
        )
        # Only some experts are chosen, since the reference is slow to dequantize each.
        sparsity = -(-self.experts // (2 * self.top_k))
        for rows in _ROWS:
            x = cases.coarse(tokens := rows * sparsity, hidden)
            best, ids = cases.untied(tokens, -(-self.experts // sparsity)).topk(self.top_k)
            ids, weights = ids.int() * sparsity, best.float().softmax(1)
            slots = cases.ints([*range(tokens - 1), -1])
            yield kernels.fused_moe(x, ids, weights, slots, experts, self.activation)[:-1]

    def _stack(self, cases: Cases, layout: Layout | None, outputs: int, inputs: int) -> Weight:
        distinct = min(self.experts, _DISTINCT_EXPERTS)
        weights = [cases.weight(layout, outputs, inputs) for _ in range(distinct)]
        return stack_experts([weights[index % distinct] for index in range(self.experts)])
