"""Norms. Each adds the residual first, which a kernel does in the same pass over memory."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.shapes.pointwise import RMSNormShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.parameters import Recipe, derive

Norm = Callable[[Tensor, Tensor | None, ForwardContext], tuple[Tensor, Tensor]]
"""Takes x and a residual, and returns the norm of their sum, and that sum."""


def norm_weight(b: Builder, size: int, offset: float = 0.0) -> Recipe[Tensor]:
    """An offset, as Gemma's 1, is added in float32: 16 bits would lose most of a small weight."""
    weight = b.read("weight", size)
    return derive(lambda stored: stored.float() + offset, weight) if offset else weight


class RMSNorm:
    def __init__(self, b: Builder, size: int, eps: float, offset: float = 0.0) -> None:
        self._weight = b.hold(norm_weight(b, size, offset))
        self._eps = eps
        self._shape = RMSNormShape(size=size, float32_weight=bool(offset))
        b.uses(self._shape)

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        return ctx.kernels[self._shape].add_rms_norm(x, residual, self._weight, self._eps)


class LayerNorm:
    def __init__(self, b: Builder, size: int, eps: float, bias: bool = True) -> None:
        self._weight = b.param("weight", size)
        self._eps = eps
        self._bias = b.param("bias", size) if bias else None

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x = x if residual is None else residual.add_(x)
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps), x
