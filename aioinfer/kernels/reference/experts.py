"""A mixture of experts that runs only the chosen ones, each once, on the tokens that chose it."""

from collections.abc import Callable

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import ExpertSpec
from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.reference.pointwise import silu_multiply
from aioinfer.kernels.reference.quantized import multiply


def mix(
    x: Tensor,
    logits: Tensor,
    slots: Tensor,
    run_expert: Callable[[int, Tensor], Tensor],
    spec: ExpertSpec,
) -> Tensor:
    real = (slots >= 0).nonzero()[:, 0]
    shares, experts = logits[real].float().softmax(-1).topk(spec.top_k)
    if spec.renormalize:
        shares /= shares.sum(-1, keepdim=True)

    order = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount().tolist()
    tokens, shares = real[order // spec.top_k], shares.view(-1, 1)[order]
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert, (own, share) in enumerate(
        zip(tokens.split(counts), shares.split(counts), strict=True)
    ):
        if len(own):
            mixed.index_add_(0, own, run_expert(expert, x[own]) * share)
    return mixed.to(x.dtype)


def fused_moe(
    x: Tensor, logits: Tensor, slots: Tensor, gate_up: Weight, down: Weight, spec: ExpertSpec
) -> Tensor:
    def run_expert(expert: int, x: Tensor) -> Tensor:
        return multiply(silu_multiply(multiply(x, gate_up[expert], None)), down[expert], None)

    return mix(x, logits, slots, run_expert, spec)
