"""The two layouts that quantized matrices are kept in, whatever the checkpoint's own was.

Like a dense weight, each stands for [outputs, inputs], or for [experts, outputs, inputs].
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Float8:
    """The weight is `values * scales`, with each scale repeated over its group of inputs."""

    values: Tensor  # float8_e4m3fn [..., outputs, inputs]
    scales: Tensor  # float32 [..., outputs, groups]


@dataclass(frozen=True, slots=True)
class Int4:
    """Made by `pack_int4`. Its fields are the kernels' business."""


Quantized = Float8 | Int4
Weight = Tensor | Quantized


def pack_int4(codes: Tensor, zeros: Tensor, scales: Tensor, order: Tensor | None) -> Int4:
    """Column i of `(codes - zeros) * scales` multiplies input `order[i]`, or else input i.

    `codes` is uint8 [outputs, columns], from 0 to 15. `zeros`, likewise, and `scales` are
    [outputs, groups]. Groups are equally long runs of columns.
    """
    raise NotImplementedError


def stack_experts(weights: Sequence[Weight]) -> Weight:
    raise NotImplementedError
