"""Linear layers, split among a stage's ranks as in Megatron: by outputs or by inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.shapes.products import product_shape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.lora import lora_shapes
from aioinfer.layers.manifest import Projection
from aioinfer.layers.matrices import Matrix, dense
from aioinfer.specs.parallel import Heads, Split


class Linear:
    """A projection that may be quantized and have LoRA adapters, which are split as it is."""

    def __init__(self, b: Builder, projection: Projection, bias: Tensor | None) -> None:
        weight, format = b.matrix(projection)
        self._weight: Weight | None = None
        if format is None and b.packer is not None:
            self._packed = b.dense(weight, projection.rows, len(projection.columns), bias)
        else:
            self._weight = b.hold(weight)
        self._bias = bias
        layout = format.layout if format else None
        self._shape = product_shape(
            layout, projection.rows, len(projection.columns), bias is not None
        )
        b.uses(self._shape)
        self._low_rank = None
        if b.adapters is not None:
            self._low_rank = b.adapters.low_rank(projection)
            [self._lora_shape] = lora_shapes([projection], self._low_rank.up.shape[1])

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        if self._weight is None:
            y = self._packed(x)
        else:
            y = ctx.kernels[self._shape].multiply(x, self._weight, self._bias)
        if ctx.adapt is not None and self._low_rank is not None:
            ctx.adapt(self._lora_shape)(y, x, self._low_rank)
        return y


class ColumnParallelLinear(Linear):
    """The rank's outputs of up to three projections, side by side. An `int` size is not split.

    Outputs under one name follow one another in that stored matrix, as in Phi's `qkv_proj`.
    """

    def __init__(
        self,
        b: Builder,
        inputs: int,
        *outputs: tuple[str, int | Split],
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        splits = [(name, Split.whole(x) if isinstance(x, int) else x) for name, x in outputs]
        projection = b.projection(splits, Split.whole(inputs), transposed)
        super().__init__(b, projection, b.bias(projection) if bias else None)


class QKVParallelLinear(ColumnParallelLinear):
    def __init__(
        self,
        b: Builder,
        inputs: int,
        heads: Heads,
        head_dim: int,
        bias: bool = False,
        names: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        transposed: bool = False,
    ) -> None:
        sizes = (each.times(head_dim) for each in (heads.queries, heads.kv, heads.kv))
        super().__init__(
            b, inputs, *zip(names, sizes, strict=True), bias=bias, transposed=transposed
        )


class RowParallelLinear(Linear):
    """Takes the rank's share of the inputs. With `reduce`, it all-reduces the outputs."""

    def __init__(
        self,
        b: Builder,
        name: str,
        inputs: Split,
        outputs: int,
        bias: bool = False,
        reduce: bool = True,
        transposed: bool = False,
    ) -> None:
        projection = b.projection([(name, Split.whole(outputs))], inputs, transposed)
        adds_bias = bias and b.parallel.tp_rank == 0
        super().__init__(b, projection, b.bias(projection) if adds_bias else None)
        self._collectives = b.collectives if reduce and b.parallel.tp_size > 1 else None

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        y = super().__call__(x, ctx)
        return y if self._collectives is None else self._collectives.all_reduce(y)


def replicated(
    b: Builder, inputs: int, outputs: int, bias: bool = False, dtype: torch.dtype | None = None
) -> Matrix:
    """A small matrix, such as a router's: whole on every rank, kept dense and never adapted."""
    weight = b.param("weight", outputs, inputs, dtype=dtype)
    offsets = b.param("bias", outputs, dtype=dtype) if bias else None
    return dense(weight, offsets, b.invariant_products)
