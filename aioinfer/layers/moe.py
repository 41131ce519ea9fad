"""A mixture of experts. Every rank holds a slice of each expert, so all are equally busy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aioinfer.distributed.collectives import Collectives
from aioinfer.kernels.quantized import ExpertWeights, Weight
from aioinfer.kernels.reference.experts import mix
from aioinfer.kernels.shapes.pointwise import ActivationShape
from aioinfer.kernels.shapes.products import FusedMoEShape, RouteShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.linear import replicated
from aioinfer.layers.manifest import Part, Projection
from aioinfer.layers.matrices import Matrix
from aioinfer.layers.mlp import MLP_NAMES
from aioinfer.layers.parameters import Recipe
from aioinfer.specs.mlp import Activation, Routing
from aioinfer.specs.parallel import Split


class Router:
    """Chooses each token's experts, and returns their ids and weights."""

    def __init__(
        self,
        b: Builder,
        hidden_size: int,
        experts: int,
        routing: Routing,
        bias: bool = False,
        float32: bool = False,
        selection_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
        hash_table: Tensor | None = None,
    ) -> None:
        """`hash_table` is int32 [vocabulary, top_k], and fixes the experts of each token id."""
        self._hash_table = hash_table
        self._dtype = torch.float32 if float32 else b.dtype
        self._logits = replicated(b, hidden_size, experts, bias, self._dtype)
        self._settings = routing, selection_bias, expert_scales
        self._shape = RouteShape(
            experts=experts,
            routing=routing,
            bias=selection_bias is not None,
            expert_scales=expert_scales is not None,
            float32_logits=float32,
            hashed=hash_table is not None,
        )
        b.uses(self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        logits = self._logits(x.to(self._dtype))
        table = self._hash_table
        assigned = None if table is None else table.index_select(0, ctx.batches[0].tokens)
        return ctx.kernels[self._shape].route(logits, *self._settings, assigned)


@dataclass(frozen=True, kw_only=True)
class ExpertStorage:
    """How a checkpoint stores experts: each as an MLP of its own, or all in stacked tensors."""

    names: Sequence[str] = MLP_NAMES
    stacked: bool = False
    """The family's own checkpoints stack them, as `gate_up_proj` and `down_proj`. The switches
    below describe that form."""
    transposed: bool = False
    alternating_gate_up: bool = False
    """Gate rows are the even rows of `gate_up_proj`, and not its first half."""
    bias: bool = False

    def projections(
        self, b: Builder, count: int, hidden: Split, units: Split
    ) -> tuple[Callable[[int], Projection], Callable[[int], Projection]]:
        """Two functions, which give an expert's gate-up projection and its down projection."""
        *ups, down = self._stored_names(b)
        stack = "gate_up_proj" if len(ups) == 2 else "up_proj"
        is_apart = b.has_matrix(f"0.{self.names[0]}")
        if is_apart or not (self.stacked or b.has_matrix(stack, stacked=True)):
            return (
                lambda expert: b.projection([(f"{expert}.{up}", units) for up in ups], hidden),
                lambda expert: b.projection([(f"{expert}.{down}", hidden)], units),
            )
        first = b.projection([(stack, units)] * len(ups), hidden, self.transposed, count)
        if self.alternating_gate_up:
            matrix = first.parts[0].matrix
            own = units.times(2).own
            first = first._replace(parts=(Part(matrix, own[::2]), Part(matrix, own[1::2])))
        second = b.projection([("down_proj", hidden)], units, self.transposed, count)
        return lambda _: first, lambda _: second

    def _stored_names(self, b: Builder) -> Sequence[str]:
        """Quantizers may give an expert's matrices the usual names, or fuse its gate and up."""
        if len(self.names) == 3:
            for names in MLP_NAMES, ("gate_up_proj", "gate_up_proj", "down_proj"):
                if b.has_matrix(f"0.{names[0]}"):
                    return names
        return self.names


class FusedMoE:
    """The routed experts. The result is this rank's partial sum, which the caller all-reduces."""

    def __init__(
        self,
        b: Builder,
        hidden_size: int,
        size: int,
        count: int,
        top_k: int,
        activation: Activation,
        storage: ExpertStorage | None = None,
    ) -> None:
        storage = storage or ExpertStorage()
        units = b.split(size)
        first, second = storage.projections(b, count, Split.whole(hidden_size), units)
        first_recipe, first_format = b.experts(first, count, top_k)
        second_recipe, second_format = b.experts(second, count, 1)
        first_bias = b.experts_bias(first, count) if storage.bias else None
        second_bias = (
            b.experts_bias(second, count) if storage.bias and b.parallel.tp_rank == 0 else None
        )
        self._shape = FusedMoEShape(
            experts=count,
            top_k=top_k,
            activation=activation,
            layout=first_format.layout if first_format else None,
            down_layout=second_format.layout if second_format else None,
            gate_up_bias=first_bias is not None,
            down_bias=second_bias is not None,
        )
        self._activation_shape = ActivationShape(size=len(units.own), activation=activation)
        b.uses(self._shape, self._activation_shape)

        self._activation = activation
        self._packed: list[list[Matrix]] = []
        if b.packer and b.packer.dtype == torch.float16 and not (first_format or second_format):
            # The CPU's kernel for stacks reads no float16, so each expert is a packed matrix.
            self._packed = [
                _packed_experts(b, first_recipe, first(0), first_bias, count),
                _packed_experts(b, second_recipe, second(0), second_bias, count),
            ]
        else:
            gate_up = b.stack(first_recipe, count)
            down = b.stack(second_recipe, count)
            self._experts = ExpertWeights(gate_up, down, first_bias, second_bias)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, ctx: ForwardContext) -> Tensor:
        slots = ctx.batches[0].slot_mapping
        if not self._packed:
            fused_moe = ctx.kernels[self._shape].fused_moe
            return fused_moe(x, ids, weights, slots, self._experts, self._activation)
        first, second = self._packed
        activate = ctx.kernels[self._activation_shape].activate

        def run_expert(expert: int, x: Tensor) -> Tensor:
            return second[expert](activate(first[expert](x), self._activation))

        return mix(x, ids, weights, slots, run_expert)


def _packed_experts(
    b: Builder,
    recipe_of: Callable[[int], Recipe[Weight]],
    projection: Projection,
    bias: Tensor | None,
    count: int,
) -> list[Matrix]:
    sizes = projection.rows, len(projection.columns)
    return [b.dense(recipe_of(n), *sizes, None if bias is None else bias[n]) for n in range(count)]


@dataclass(frozen=True, slots=True)
class SparseMLP:
    """A layer's MoE block. One all-reduce serves the routed and the shared experts."""

    collectives: Collectives
    router: Router
    experts: FusedMoE
    shared_expert: Module | None = None
    """An MLP that was built with `reduce=False`."""
    shared_gate: Matrix | None = None

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        y = self.experts(x, *self.router(x, ctx), ctx)
        if self.shared_expert is not None and self.shared_gate is not None:
            y.addcmul_(self.shared_expert(x, ctx), self.shared_gate(x).sigmoid_())
        elif self.shared_expert is not None:
            y += self.shared_expert(x, ctx)
        return self.collectives.all_reduce(y)
