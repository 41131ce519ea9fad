"""Products with quantized weights, and with experts.

Sizes are run-time values, so made-up matrices run the same compiled code as the model's own.
"""

from collections.abc import Iterator

from torch import Tensor

from aioinfer.checkpoint.spec import ExpertSpec, Quantization
from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Weight, stack_experts
from aioinfer.kernels.shapes import KernelShape

_ROWS = (3, 40, 70)  # one for each size of tile
_DEEP = 6 * 256  # inputs for six steps of the deepest tile
_MOST_SPLITS = 16  # programs that share a row's inputs
_DISTINCT_EXPERTS = 7  # the rest are copies, since drawing them is slow
_FLOAT8_SUMS = 2e-2  # an H100 adds 8-bit products with about 14 bits


class QuantizedProductShape(KernelShape, frozen=True, kw_only=True):
    quant_config: Quantization
    bias: bool = False

    kernel = "multiply"

    @property
    def least_tolerance(self) -> float:
        return _FLOAT8_SUMS if self.quant_config.kind == "float8" else 0.0

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        inputs, outputs = _MOST_SPLITS * _DEEP if cases.pipelined else 256, 80
        bias = cases.normal(outputs) if self.bias else None
        # With few inputs, one program takes a whole row, and adds the bias itself.
        for size in dict.fromkeys([inputs, 256]):
            weight = cases.quantized(self.quant_config, outputs, size, reordered=True)
            for rows in _ROWS:
                yield kernels.multiply(cases.coarse(rows, size), weight, bias)


class FusedMoEShape(KernelShape, frozen=True, kw_only=True):
    experts: int
    top_k: int
    renormalize: bool
    quant_config: Quantization | None = None

    kernel = "fused_moe"

    @property
    def least_tolerance(self) -> float:
        is_float8 = self.quant_config is not None and self.quant_config.kind == "float8"
        return 2 * _FLOAT8_SUMS if is_float8 else 0.0

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        if not cases.pipelined:
            yield from self._mixed(kernels, cases, 64, 32)
            return
        # Each product is the deep one in turn. The fewer the experts, the more it is split.
        deep = _DEEP * min(_MOST_SPLITS, max(1, 128 // self.experts))
        yield from self._mixed(kernels, cases, deep, 256)
        yield from self._mixed(kernels, cases, 256, deep)

    def _mixed(self, kernels: Kernels, cases: Cases, hidden: int, size: int) -> Iterator[Tensor]:
        gate_up, down = self._stack(cases, 2 * size, hidden), self._stack(cases, hidden, size)
        spec = ExpertSpec(
            count=self.experts,
            top_k=self.top_k,
            size=size,
            renormalize=self.renormalize,
            layers=frozenset(),
        )
        # Only some experts are chosen, since the reference is slow to dequantize each.
        sparsity = -(-self.experts // (2 * self.top_k))
        for rows in _ROWS:
            x = cases.coarse(tokens := rows * sparsity, hidden)
            logits = x.new_full((tokens, self.experts), -1e4)
            logits[:, ::sparsity] = cases.untied(tokens, -(-self.experts // sparsity))
            slots = cases.ints([*range(tokens - 1), -1])
            yield kernels.fused_moe(x, logits, slots, gate_up, down, spec)[:-1]

    def _stack(self, cases: Cases, outputs: int, inputs: int) -> Weight:
        distinct = min(self.experts, _DISTINCT_EXPERTS)
        some = [cases.weight(self.quant_config, outputs, inputs) for _ in range(distinct)]
        return stack_experts([some[index % distinct] for index in range(self.experts)])
