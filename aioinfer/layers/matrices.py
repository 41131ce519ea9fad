"""An unquantized matrix, as the function from x to x @ weight.T + bias."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

Matrix = Callable[[Tensor], Tensor]


def dense(weight: Tensor, bias: Tensor | None) -> Matrix:
    return partial(F.linear, weight=weight, bias=bias)
