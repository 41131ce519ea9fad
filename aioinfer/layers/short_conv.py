"""LFM's gated short convolution, `C * conv(B * x)`. Ranks split it by channels."""

import torch
from torch import Tensor

from aioinfer.kernels.shapes.recurrence import CausalConvShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.specs.cache import StateSpec


class ShortConv:
    def __init__(self, b: Builder, hidden_size: int, width: int, bias: bool) -> None:
        channels = b.split(hidden_size)
        own = len(channels.own)
        self._in_proj = ColumnParallelLinear(
            b, hidden_size, *[("in_proj", channels)] * 3, bias=bias
        )
        weight = b.read("conv.weight", channels, 1, width, dtype=torch.float32)
        self._weight = b.derived(lambda stored: stored[:, 0].T.contiguous(), weight)
        self._bias = b.param("conv.bias", channels, dtype=torch.float32) if bias else None
        self._out_proj = RowParallelLinear(b, "out_proj", channels, hidden_size, bias)
        self._cache = b.cache(StateSpec((((width - 1, own), b.dtype_name),)))
        self._shape = CausalConvShape(channels=own, stride=own, bias=bias, width=width, silu=False)
        b.uses(self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        input_gate, output_gate, x = self._in_proj(x, ctx).chunk(3, 1)
        own = ctx.caches[self._cache]
        [state] = own.tensors
        convolve = ctx.plan(ctx.kernels[self._shape].plan_causal_conv1d, own.group)
        y = convolve(input_gate * x, self._weight, self._bias, state, silu=False)
        return self._out_proj(y.mul_(output_gate), ctx)
