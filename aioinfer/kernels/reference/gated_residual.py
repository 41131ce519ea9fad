"""The two halves of Qwen4's gated residual: writing to the streams, and reading from them."""

import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.gated_residual import Injection


def inject_and_norm(
    streams: Tensor, injection: Injection | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    streams = streams if injection is None else injection.into(streams)
    normed = F.rms_norm(streams.float(), streams.shape[2:], eps=eps).mul_(weight)
    return normed.to(streams.dtype), streams


def mix_streams(normed: Tensor, low_rank: Tensor, weight: Tensor) -> Tensor:
    logits = F.linear(F.silu(low_rank / normed.shape[1]), weight).view_as(normed)
    return logits.float().sigmoid_().mul_(normed).mean(1).to(normed.dtype)
