"""Quantized products and experts, against torch's products with the same weights made dense."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import (
    ExpertWeights,
    Layout,
    Quantized,
    Weight,
    dequantize,
    stack_experts,
)
from aioinfer.specs.mlp import Activation, Routing
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

# Each with the bits that its most compact checkpoints store for a weight, scales included.
FORMATS = {
    "FP8": (Layout("float8"), 8),
    "FP8 blocks": (Layout("float8", group=128), 8),
    "4-bit": (Layout("int4", group=128), 4 + 16 / 128),
    "MXFP4": (Layout("mxfp4", 32), 4 + 8 / 32),
    "NVFP4": (Layout("nvfp4", 16), 4 + 8 / 16),
}
_DRAWN_EXPERTS = 5  # the rest are copies, since drawing them is slow
_TOKENS_AT_ONCE = 1024  # that torch runs through every expert
_FLOAT8_EXPERTS_ERROR = 2**-4  # the most that rounding the activated values to e4m3 can make


class Experts(NamedTuple):
    number: int
    top_k: int
    hidden: int
    size: int


def run(options: Options) -> Iterator[Row]:
    cases = Cases(torch.device(options.device), getattr(torch, options.model.dtype))
    token_counts = [2] if options.toy else [1, 32, 256, 2048]
    layers = {name: _layer(options, cases, how) for name, (how, _) in FORMATS.items()}
    for name, layer in layers.items():
        stored = sum(dense.numel() for _, dense in layer) * FORMATS[name][1] / 8
        held = sum(weight.nbytes for weight, _ in layer)
        yield Row(f"resident {name}", {"excess_percent": 100 * (held / stored - 1)})

    model = options.sparse_model
    experts = Experts(
        model.num_experts, model.num_experts_per_tok, model.hidden_size, model.moe_intermediate_size
    )

    def all_cases() -> Iterator[Case]:
        for name, layer in layers.items():
            yield from (_products(cases, name, layer, tokens) for tokens in token_counts)
        for name in "dense", "FP8 blocks", "4-bit", "MXFP4", "NVFP4":
            names = {tokens: f"{name} experts x {tokens}" for tokens in token_counts}
            yield from expert_cases(options, cases, name, experts, names)

    yield from compare(options, all_cases())


def _layer(options: Options, cases: Cases, how: Layout) -> list[tuple[Quantized, Tensor]]:
    model = options.model
    hidden, mlp = model.hidden_size, model.intermediate_size
    qkv = hidden + 2 * model.num_key_value_heads * model.head_dim
    shapes = (qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)
    weights = [cases.quantized(how, *shape) for shape in shapes]
    return [(weight, dequantize(weight, getattr(torch, model.dtype))) for weight in weights]


def _products(cases: Cases, name: str, layer: list[tuple[Quantized, Tensor]], tokens: int) -> Case:
    def make() -> tuple[Call, Call]:
        """A layer's weights are twice an H100's cache or more, so they need no copies."""
        xs = [cases.coarse(tokens, dense.shape[1]) for _, dense in layer]
        return (
            lambda: [triton.multiply(x, w, None) for x, (w, _) in zip(xs, layer, strict=True)],
            lambda: [F.linear(x, dense) for x, (_, dense) in zip(xs, layer, strict=True)],
        )

    size = sum(w.nbytes + tokens * sum(dense.shape) * dense.itemsize for w, dense in layer)
    flops = 2 * tokens * sum(dense.numel() for _, dense in layer)
    return Case(f"{name} layer x {tokens}", make, size, flops)


def expert_cases(
    options: Options, cases: Cases, format: str, shape: Experts, names: dict[int, str]
) -> Iterator[Case]:
    """A case for each number of tokens in `names`."""
    model, how = options.sparse_model, FORMATS[format][0] if format in FORMATS else None
    count, top_k, hidden, size = shape
    routing = Routing(top_k=top_k)
    stacks: list[Weight] = []
    for sizes in (2 * size, hidden), (hidden, size):
        some = [cases.weight(how, *sizes) for _ in range(_DRAWN_EXPERTS)]
        stacks.append(stack_experts([some[index % len(some)] for index in range(count)]))
    experts = ExpertWeights(stacks[0], stacks[1])
    dense = [dequantize(stack, getattr(torch, model.dtype)) for stack in stacks]
    every_expert = partial(_run_every_expert, gate_up=dense[0], down=dense[1], top_k=top_k)

    def make(tokens: int) -> tuple[Call, Call]:
        x, logits = cases.coarse(tokens, hidden), cases.untied(tokens, count)
        slots = cases.ints(range(tokens))
        parts = [*zip(x.split(_TOKENS_AT_ONCE), logits.split(_TOKENS_AT_ONCE), strict=True)]
        return (
            lambda: [
                triton.fused_moe(x, *triton.route(logits, routing), slots, experts, Activation())
            ],
            lambda: [torch.cat([every_expert(*each) for each in parts])],
        )

    is_rounded = how is not None and how.kind == "float8" and not options.toy
    for tokens, name in names.items():
        reached = 1 - (1 - routing.top_k / count) ** tokens
        yield Case(
            name,
            partial(make, tokens),
            size=round(reached * sum(stack.nbytes for stack in stacks)),
            flops=6 * tokens * routing.top_k * size * hidden,
            tolerance=_FLOAT8_EXPERTS_ERROR if is_rounded else None,
        )


def _run_every_expert(
    x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int
) -> Tensor:
    """A graph cannot hold the reference. This is wasteful, so judge by the ceiling instead."""
    best, experts = logits.topk(top_k)
    shares = torch.zeros_like(logits).scatter_(1, experts, best.softmax(1))
    inner = reference.activate(x @ gate_up.mT, Activation())
    return torch.einsum("eth,te->th", inner @ down.mT, shares)
