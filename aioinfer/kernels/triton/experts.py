"""A mixture of experts: route, two grouped products, and a weighted sum in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.checkpoint.spec import ExpertSpec
from aioinfer.kernels.quantized import Weight
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.matrices import multiply_routed
from aioinfer.kernels.triton.pointwise import silu_multiply
from aioinfer.kernels.triton.routing import route

_TILE = 1024


def fused_moe(
    x: Tensor, logits: Tensor, slots: Tensor, gate_up: Weight, down: Weight, spec: ExpertSpec
) -> Tensor:
    routes = route(logits, slots, spec)
    inner = silu_multiply(multiply_routed(x, gate_up, routes, may_round=True))
    # Gated values have the worst outliers, and the second product is a third of the work.
    outputs = multiply_routed(inner, down, routes, may_round=False)
    mixed, (tokens, hidden) = x.new_empty(x.shape), x.shape
    launch(
        _weigh_experts, (tokens, blocks_of(hidden, _TILE)), outputs, routes.shares, mixed, hidden,
        CHOSEN=spec.top_k, TILE=_TILE,
    )  # fmt: skip
    return mixed


@triton.jit
def _weigh_experts(outputs, shares, mixed, hidden, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        output = tl.load(outputs + pair * hidden + at, at < hidden, other=0.0)
        total += output.to(tl.float32) * tl.load(shares + pair)
    tl.store(mixed + token * hidden + at, total, at < hidden)
