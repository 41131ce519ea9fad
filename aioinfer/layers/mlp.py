"""A layer's dense MLP, whose units are cut among a stage's ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from aioinfer.kernels.shapes.pointwise import ActivationShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.layers.matrices import Matrix
from aioinfer.specs.mlp import Activation

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")

PlainActivation = Literal["gelu", "gelu_tanh", "relu", "silu"]
PLAIN_ACTIVATIONS: dict[PlainActivation, Matrix] = {
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "relu": torch.relu_,
    "silu": torch.ops.aten.silu_.default,
}


class MLP:
    """Llama's gated MLP. For an activation with no gate, `names` has only up and down."""

    def __init__(
        self,
        b: Builder,
        hidden_size: int,
        size: int,
        activation: Activation,
        bias: bool = False,
        names: Sequence[str] = MLP_NAMES,
        reduce: bool = True,
    ) -> None:
        units = b.split(size)
        (*ups, down) = names
        self._up = ColumnParallelLinear(b, hidden_size, *((up, units) for up in ups), bias=bias)
        self._down = RowParallelLinear(b, down, units, hidden_size, bias, reduce)
        self._activation = activation
        self._shape = ActivationShape(size=len(units.own), activation=activation)
        b.uses(self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        activate = ctx.kernels[self._shape].activate
        return self._down(activate(self._up(x, ctx), self._activation), ctx)


class PlainMLP:
    """The MLP of BERT and GPT-2, with biases, no gate, and torch's own activation."""

    def __init__(
        self,
        b: Builder,
        hidden_size: int,
        size: int,
        activation: PlainActivation,
        names: tuple[str, str],
        transposed: bool = False,
    ) -> None:
        units = b.split(size)
        (up, down) = names
        self._up = ColumnParallelLinear(
            b, hidden_size, (up, units), bias=True, transposed=transposed
        )
        self._down = RowParallelLinear(
            b, down, units, hidden_size, bias=True, transposed=transposed
        )
        self._activate = PLAIN_ACTIVATIONS[activation]

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self._down(self._activate(self._up(x, ctx)), ctx)
