"""Attention whose output is multiplied by a gate, which has a projection of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from aioinfer.layers.context import ForwardContext, Module


@dataclass(frozen=True, slots=True)
class GatedSelfAttention:
    qkv_proj: Module
    attn: Module
    gate_proj: Module
    """Gives one gate for each of the rank's heads, or one for each of their values.

    The gate is not fused with QKV, since a quantized checkpoint may leave it alone unquantized.
    """
    activate: Callable[[Tensor], Tensor]
    o_proj: Module

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        gates = self.activate(self.gate_proj(x, ctx))
        output = self.attn(self.qkv_proj(x, ctx), ctx).unflatten(1, (gates.shape[1], -1))
        return self.o_proj(output.mul_(gates[..., None]).flatten(1), ctx)
