"""The convolution, scan and gated norm of Gated DeltaNet, KDA and Mamba-2, against torch's.

Planning is left out, since all of a step's layers share it.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from aioinfer.kernels import Kernels, reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.recurrence import CONV_WIDTH, SHORT
from aioinfer.kernels.shapes.recurrence import ScanShape, recurrent_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row


class Step(NamedTuple):
    sequences: int
    length: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length}"

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def states(self) -> int:
        """Read and written."""
        return self.sequences + (self.tokens if self.length <= SHORT else self.sequences)


LAYERS = {
    "Qwen3.5-27B": ScanShape(heads=48, key_heads=16, key_dim=128, value_dim=128, delta_rule=True),
    "Nemotron Nano": ScanShape(heads=64, key_heads=8, key_dim=128, value_dim=64, delta_rule=False),
    "GLM-5.3-Flash": ScanShape(  # at -tp 4
        heads=16, key_heads=16, key_dim=128, value_dim=128, delta_rule=True, min_log_decay=-5.0
    ),
}
STEPS = [Step(1, 1), Step(128, 1), Step(16, 4), Step(1, 2048), Step(8, 256)]
TOY_LAYERS = {
    "toy": ScanShape(heads=2, key_heads=1, key_dim=16, value_dim=8, delta_rule=True),
    "toy KDA": replace(LAYERS["GLM-5.3-Flash"], heads=1, key_heads=1, key_dim=16, value_dim=8),
}
TOY_STEPS = [Step(2, 1), Step(1, 20)]


def run(options: Options) -> Iterator[Row]:
    layers, steps = (TOY_LAYERS, TOY_STEPS) if options.toy else (LAYERS, STEPS)
    cases = Cases(torch.device(options.device), getattr(torch, options.model.dtype))
    return compare(
        options,
        (
            case(options, cases, name, shape, step)
            for name, shape in layers.items()
            for case in (_conv, _scan, _norm)
            for step in steps
        ),
    )


def _conv(options: Options, cases: Cases, name: str, shape: ScanShape, step: Step) -> Case:
    batch, slots = recurrent_batch(cases, [(step.length, "own")] * step.sequences)
    channels = 2 * shape.key_heads * shape.key_dim + shape.heads * shape.value_dim

    def side(kernels: Kernels, x: Tensor, weight: Tensor, state: Tensor) -> Call:
        convolve = kernels.plan_causal_conv1d(batch)
        return lambda: [convolve(x, weight, None, state), state]

    def make() -> tuple[Call, Call]:
        x, weight = random(options, step.tokens, channels), random(options, CONV_WIDTH, channels)
        state, weight = random(options, len(slots), CONV_WIDTH - 1, channels), weight.float()
        return side(triton, x, weight, state.clone()), side(reference, x, weight, state)

    rows = 2 * step.tokens + (CONV_WIDTH - 1) * step.states
    return Case(f"{name} conv, {step}", make, (rows * _width(options) + 4 * CONV_WIDTH) * channels)


def _scan(options: Options, cases: Cases, name: str, shape: ScanShape, step: Step) -> Case:
    batch, slots = recurrent_batch(cases, [(step.length, "own")] * step.sequences)
    values = shape.heads * shape.value_dim

    def make() -> tuple[Call, Call]:
        inputs = shape.inputs(cases, step.tokens)
        state = random(options, len(slots), shape.heads, shape.value_dim, shape.key_dim).float()

        def side(kernels: Kernels, state: Tensor) -> Call:
            scan = kernels.plan_scan(batch)
            return lambda: [scan(inputs, state).flatten(1), state.flatten(1)]

        return side(triton, state.clone()), side(reference, state)

    keys = shape.key_heads * shape.key_dim
    decays = 0 if shape.min_log_decay is None else keys
    token = (2 * (keys + values) + decays) * _width(options)
    size = step.tokens * token + 4 * step.states * values * shape.key_dim
    flops = (6 if shape.delta_rule else 4) * step.tokens * values * shape.key_dim
    return Case(f"{name} scan, {step}", make, size, flops)


def _norm(options: Options, cases: Cases, name: str, shape: ScanShape, step: Step) -> Case:
    width = shape.heads * shape.value_dim
    groups = shape.heads if shape.delta_rule else shape.key_heads

    def make() -> tuple[Call, Call]:
        x, gate = random(options, 2, step.tokens, width)
        weight = random(options, groups, width // groups).float()
        is_kda = shape.min_log_decay is not None

        def call(kernels: Kernels) -> list[Tensor]:
            return [kernels.gated_rms_norm(x, gate, weight, 1e-6, not shape.delta_rule, is_kda)]

        return partial(call, triton), partial(call, reference)

    return Case(f"{name} gated norm, {step}", make, (3 * step.tokens * _width(options) + 4) * width)


def _width(options: Options) -> int:
    dtype: torch.dtype = getattr(torch, options.model.dtype)
    return dtype.itemsize
