"""An unquantized matrix, as the function from x to x @ weight.T + bias."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Matrix = Callable[[Tensor], Tensor]


def dense(weight: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> Matrix:
    if batch_invariant:
        return invariant(weight, bias, weight.dtype)
    return partial(F.linear, weight=weight, bias=bias)


def invariant(weight: Tensor, bias: Tensor | None, result_dtype: torch.dtype) -> Matrix:
    """Triton's product, in which a row's result does not depend on the other rows."""
    from aioinfer.kernels.triton.matrices import multiply_invariant

    return partial(multiply_invariant, weight=weight, bias=bias, dtype=result_dtype)
