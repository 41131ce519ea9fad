"""Checks a Triton kernel against torch, and then times both."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.gpu.ceilings import Ceilings, measure_ceilings
from bench.gpu.parts import Options
from bench.gpu.timing import input_sets, seconds_per_call
from bench.report import Row

Call = Callable[[], Sequence[Tensor]]

# Both sides round, so each is allowed several units in the last place.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int32: 0.0}


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    make: Callable[[], tuple[Call, Call]]
    """Draws fresh inputs, and returns Triton's call and torch's, each on its own copy."""
    size: int
    """The fewest bytes that it must read and write."""
    flops: int = 0
    tolerance: float | None = None
    """None goes by the output's type."""


def compare(options: Options, cases: Iterable[Case]) -> Iterator[Row]:
    ceilings = measure_ceilings(options)
    for case in (case for case in cases if case.name not in options.done):
        try:
            yield _compare(options, case, ceilings)
        except Exception as error:  # one kernel that does not compile must not hide the others
            traceback.print_exc()
            yield Row(case.name, problem=f"{type(error).__name__}: {str(error)[-500:]}")


def _compare(options: Options, case: Case, ceilings: Ceilings) -> Row:
    sets = input_sets(options.device, case.size)
    ours, theirs = zip(*(case.make() for _ in range(sets)), strict=True)
    outputs = list(zip(ours[0](), theirs[0](), strict=True))
    error = max(error_of(*pair) for pair in outputs)
    tolerance = case.tolerance or TOLERANCE[outputs[0][1].dtype]
    if error > tolerance:
        return Row(case.name, problem=f"it differs from torch by {error:.3g}, over {tolerance:g}")

    seconds, torch_seconds = (seconds_per_call(options.device, side) for side in (ours, theirs))
    figures = {
        "triton_us": 1e6 * seconds,
        "torch_us": 1e6 * torch_seconds,
        "speedup": torch_seconds / seconds,
        "ceiling_percent": 100 * ceilings.least_seconds(case.size, case.flops) / seconds,
        "error": error,
        "gb_per_s": case.size / seconds / 1e9,
    }
    if case.flops:
        figures["tflops_per_s"] = case.flops / seconds / 1e12
    return Row(case.name, figures)


def error_of(actual: Tensor, expected: Tensor) -> float:
    """The share of token ids that differ, or the worst vector's relative error. NaN is infinite."""
    if not expected.is_floating_point():
        return float((actual != expected).float().mean())
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
