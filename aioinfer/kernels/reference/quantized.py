"""Multiplies by a quantized weight, which is dequantized for each call to save memory."""

import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.quantized import Weight, dequantize


def multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return F.linear(x, dequantize(weight, x.dtype)[:, : x.shape[1]], bias)
