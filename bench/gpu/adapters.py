"""Shrink and expand for one layer's four projections, against products over each adapter's tokens.

Planning is left out, since all of a step's layers share it.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aioinfer.kernels import Adapt, Kernels, reference, triton
from aioinfer.kernels.batch import LowRank
from aioinfer.kernels.cases import Cases
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_SLOTS = 8


class Step(NamedTuple):
    """The tokens take the adapters in turn."""

    tokens: int
    adapters: int
    rank: int
    max_rank: int


STEPS = [
    Step(1, 1, 16, 16),
    Step(16, 8, 16, 16),
    Step(16, 8, 16, 64),
    Step(256, 8, 16, 16),
    Step(256, 8, 64, 64),
    Step(2048, 1, 16, 16),
    Step(2048, 8, 64, 64),
]
TOY_STEPS = [Step(4, 2, 4, 8)]


def run(options: Options) -> Iterator[Row]:
    return compare(
        options, (_case(options, step) for step in (TOY_STEPS if options.toy else STEPS))
    )


def _case(options: Options, step: Step) -> Case:
    model, (tokens, adapters, rank, max_rank) = options.model, step
    dtype: torch.dtype = getattr(torch, model.dtype)
    hidden, mlp = model.hidden_size, model.intermediate_size
    queries = model.num_attention_heads * model.head_dim
    keys = model.num_key_value_heads * model.head_dim
    linears: list[tuple[int, tuple[int, ...]]] = [
        (hidden, (queries, keys, keys)),
        (queries, (hidden,)),
        (hidden, (mlp, mlp)),
        (mlp, (hidden,)),
    ]
    cases = Cases(torch.device(options.device), dtype)
    ranks = [rank] * adapters + [0] * (_SLOTS - adapters)
    plan = cases.ints([token % adapters for token in range(tokens)]), cases.ints(ranks)

    def side(kernels: Kernels, xs: list[Tensor], ys: list[Tensor], table: list[LowRank]) -> Call:
        return partial(_layer, kernels.plan_adapters(*plan), [y.clone() for y in ys], xs, table)

    def make() -> tuple[Call, Call]:
        table = [cases.low_rank(ranks, max_rank, *linear) for linear in linears]
        xs = [random(options, tokens, inputs) for inputs, _ in linears]
        ys = [random(options, tokens, sum(parts)) for _, parts in linears]
        return side(triton, xs, ys, table), side(reference, xs, ys, table)

    line = sum(inputs * len(parts) + sum(parts) for inputs, parts in linears)
    token = sum(inputs + 2 * sum(parts) for inputs, parts in linears)
    return Case(
        f"{tokens} tokens, {adapters} x rank {rank} of {max_rank}",
        make,
        size=(adapters * rank * line + tokens * token) * dtype.itemsize,
        flops=2 * tokens * rank * line,
    )


def _layer(adapt: Adapt, ys: list[Tensor], xs: list[Tensor], table: list[LowRank]) -> list[Tensor]:
    for y, x, weights in zip(ys, xs, table, strict=True):
        adapt(y, x, weights)
    return ys
