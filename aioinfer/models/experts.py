"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Callable

from torch import Tensor

from aioinfer.checkpoint.spec import ExpertSpec
from aioinfer.kernels.quantized import stack_experts
from aioinfer.kernels.reference.experts import mix
from aioinfer.models.layers import ForwardContext, GatedMLP, Workshop, whole_matrix
from aioinfer.models.matrices import dense

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From tokens, their router's logits and their cache slots, to this rank's part of the result."""


class Experts:
    """Every rank routes alike and has a part of each expert, so one sum joins them all."""

    def __init__(self, shop: Workshop, name: str, spec: ExpertSpec) -> None:
        self._router = whole_matrix(shop, f"{name}.gate")
        self._mix = _routed(shop, f"{name}.experts", spec)
        self._shared = None
        if spec.shared_size:
            mlp = GatedMLP(shop, f"{name}.shared_expert", shop.shard.shared_mlp, sums=False)
            self._shared = mlp, whole_matrix(shop, f"{name}.shared_expert_gate")
        self._collectives = shop.collectives

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        y = self._mix(x, self._router(x), ctx.batches[0].slot_mapping)
        if self._shared is not None:
            mlp, gate = self._shared
            y.addcmul_(mlp(x, ctx), gate(x).sigmoid_())
        return self._collectives.all_reduce(y)


def _routed(shop: Workshop, name: str, spec: ExpertSpec) -> Mix:
    read, units, kernels = shop.weights.matrix, shop.shard.expert_mlp, shop.kernels
    names = [f"{name}.{expert}" for expert in range(spec.count)]
    gate_ups = (read({f"{each}.gate_proj": units, f"{each}.up_proj": units}) for each in names)
    downs = (read({f"{each}.down_proj": None}, units) for each in names)
    if shop.format is dense:
        gate_up, down = stack_experts([*gate_ups]), stack_experts([*downs])
        return lambda x, logits, slots: kernels.fused_moe(x, logits, slots, gate_up, down, spec)

    # A CPU's packed formats cannot be stacked, and need not be: it routes on the host anyway.
    first, second = ([shop.matrix(each, None) for each in half] for half in (gate_ups, downs))

    def run_expert(expert: int, x: Tensor) -> Tensor:
        return second[expert](kernels.silu_multiply(first[expert](x)))

    return lambda x, logits, slots: mix(x, logits, slots, run_expert, spec)
