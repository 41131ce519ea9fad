"""Routing, and a mixture of experts that runs each chosen expert once on all of its tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.quantized import ExpertWeights
from aioinfer.kernels.reference.pointwise import activate
from aioinfer.kernels.reference.quantized import multiply
from aioinfer.specs.mlp import Activation, Routing, Scoring

_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
    assigned: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _SCORINGS[routing.scoring](logits.float())
    choice_scores = scores if bias is None else scores + bias
    if assigned is not None:
        every = torch.arange(logits.shape[1], device=logits.device)
        times = (assigned[:, :, None] == every).sum(1)
        scores = scores * times
        choice_scores = times - every / logits.shape[1]  # the first wins a tie
    if routing.top_groups < routing.groups:
        grouped = choice_scores.unflatten(1, (routing.groups, -1))
        group_scores = grouped.topk(1 if bias is None else 2).values.sum(-1)
        worst = group_scores.topk(routing.groups - routing.top_groups, largest=False).indices
        choice_scores = grouped.scatter(
            1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
        )
    ids = choice_scores.flatten(1).topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20  # sigmoids may all be zero
    if expert_scales is not None:
        weights *= expert_scales[ids]
    return ids.int(), weights.mul_(routing.scale)


def mix(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    slots: Tensor,
    run_expert: Callable[[int, Tensor], Tensor],
) -> Tensor:
    """`fused_moe` for experts in any form, such as a CPU's packed matrices."""
    real = (slots >= 0).nonzero()[:, 0]
    experts = ids[real].flatten()
    order = experts.argsort(stable=True)
    counts = experts.bincount().tolist()
    tokens = real[order // ids.shape[1]]
    weights = weights[real].view(-1, 1)[order]
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert, (expert_tokens, weight) in enumerate(
        zip(tokens.split(counts), weights.split(counts), strict=True)
    ):
        if len(expert_tokens):
            mixed.index_add_(0, expert_tokens, run_expert(expert, x[expert_tokens]) * weight)
    return mixed.to(x.dtype)


def fused_moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    slots: Tensor,
    experts: ExpertWeights,
    activation: Activation,
) -> Tensor:
    def run_expert(expert: int, x: Tensor) -> Tensor:
        gate_up_bias, down_bias = (
            None if bias is None else bias[expert]
            for bias in (experts.gate_up_bias, experts.down_bias)
        )
        inner = activate(multiply(x, experts.gate_up[expert], gate_up_bias), activation)
        return multiply(inner, experts.down[expert], down_bias)

    return mix(x, ids, weights, slots, run_expert)
