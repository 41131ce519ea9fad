"""A mixture of experts: two grouped products, and a weighted sum in a fixed order."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.quantized import ExpertWeights
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.matrices import multiply_routed
from aioinfer.kernels.triton.routing import sort_pairs
from aioinfer.specs.mlp import Activation

_TILE = 1024


def fused_moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    slots: Tensor,
    experts: ExpertWeights,
    activation: Activation,
    batch_invariant: bool = False,
) -> Tensor:
    pairs = sort_pairs(ids.contiguous(), slots, len(experts.down))
    multiply = partial(multiply_routed, pairs=pairs, batch_invariant=batch_invariant)
    inner = multiply(x, experts.gate_up, experts.gate_up_bias)
    outputs = multiply(inner, experts.down, experts.down_bias, activation=activation)
    mixed = x.new_empty(x.shape)
    tokens, hidden = x.shape
    launch(
        _moe_sum, (tokens, blocks_of(hidden, _TILE)), outputs, weights.contiguous(), mixed, hidden,
        TOP_K=ids.shape[1], TILE=_TILE,
    )  # fmt: skip
    return mixed


@triton.jit
def _moe_sum(outputs, weights, mixed, hidden, TOP_K: tl.constexpr, TILE: tl.constexpr):
    token, offs = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(outputs + pair * hidden + offs, offs < hidden, other=0.0)
        total += output.to(tl.float32) * tl.load(weights + pair)
    tl.store(mixed + token * hidden + offs, total, offs < hidden)
