"""Finds attention's fastest tiles on this GPU, and writes them where `tiling_for` reads them.

The fields of a tiling are tuned in turn, so that a candidate costs one compile at most.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from aioinfer.kernels.triton.tiling import (
    Tile,
    Tiling,
    Winner,
    gpu_of,
    read_winners,
    reasoned_tiling,
)
from bench.gpu.attention import STEPS, TOY_STEPS, Group
from bench.gpu.comparison import TOLERANCE
from bench.gpu.parts import Options
from bench.gpu.trials import Shape, Trials
from bench.report import Row, write_json

_LEAST_GAIN = 1.02  # over the size that is there already: less may be noise
_CLOSING_SECONDS = 40  # for this process's imports, the last candidate's compile, and the writing

# In order of use, since time may run out.
SHAPES = (
    Shape(32, 8, 128),  # Llama-3.1-8B, Mistral-7B, Qwen3-4B and 8B
    Shape(64, 8, 128),  # Llama-3.1-70B, Qwen2.5-72B, Qwen3-32B
    Shape(28, 4, 128),  # Qwen2.5-7B
    Shape(40, 8, 128),  # Qwen2.5-14B and 32B, Qwen3-14B
    Shape(24, 8, 128),  # Llama-3.2-3B
    Shape(32, 8, 64),  # Llama-3.2-1B
)


class Stage(NamedTuple):
    field: str
    candidates: Sequence[Tile | int]
    steps: dict[str, list[Group]]


def _steps(*names: str) -> dict[str, list[Group]]:
    return {name: STEPS[name] for name in names}


_DECODES = _steps("decode 1 x 1k", "decode 1 x 32k", "decode 64 x 1k", "decode 256 x 320")
# A step of many decodes launches the long jobs' empty grid, so that tile costs it some time too.
_PREFILLS = _steps("prefill 8 x 256", "prefill 2k", "decode 64 x 1k") | {
    "prefill last 1k of 8k": [Group(1, 1024, 8192)]
}
_TURNS = {f"turn {new} on 32k": [Group(1, new, 32768)] for new in (32, 128, 544)}
_SHORT = [(32, 2), (64, 2), (32, 4), (64, 4), (128, 4)]  # keys and warps
_LONG = [(64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 32, 8), (128, 64, 8), (128, 128, 8)]

STAGES = (
    Stage("short", [Tile(16, *tile, stages) for tile in _SHORT for stages in (3, 5)], _DECODES),
    Stage("long", [Tile(*tile, stages) for tile in _LONG for stages in (3, 5)], _PREFILLS),
    Stage("shares", [1, 2, 3, 4, 6, 8, 12], _DECODES),
    Stage("long_shares", [1, 2, 3, 4, 6], _TURNS),
)

_TOY_SHAPES = (Shape(2, 1, 16),)
_TOY_STAGES = (
    Stage("short", [Tile(16, 128, 4, 3)], {"decode": TOY_STEPS["decode"]}),
    Stage("long", [Tile(64, 32, 4, 3)], {"prefill": TOY_STEPS["prefill"]}),
    Stage("shares", [2], {"decode": TOY_STEPS["decode"]}),
)


def run(options: Options) -> Iterator[Row]:
    deadline = time.monotonic() + options.seconds - _CLOSING_SECONDS
    file, gpu = Path(options.tiles_file), gpu_of(torch.device(options.device))
    winners = read_winners(file) if file.exists() else {}
    shapes, stages = (_TOY_SHAPES, _TOY_STAGES) if options.toy else (SHAPES, STAGES)
    steps = {name: groups for stage in stages for name, groups in stage.steps.items()}
    for index, shape in enumerate(shapes):
        trials, group = Trials(options, shape, steps), shape.heads // shape.kv_heads
        best = reasoned = reasoned_tiling(gpu, group, shape.head_dim, trials.dtype)
        try:
            for stage in stages:
                best = yield from tune(str(shape), trials, best, stage, deadline)
        except TimeoutError:  # half a sweep must not replace a whole one
            left = ", ".join(map(str, shapes[index:]))
            reason = f"No time was left for {left}. Run it again, or raise --time-limit."
            yield Row("sweep", note=reason) if index else Row("sweep", problem=reason)
            return

        # Timed afresh: the least of many noisy figures would flatter the winner.
        after, before = (trials.microseconds(tiling, steps) for tiling in (best, reasoned))
        card = "CPU at toy size" if options.toy else torch.cuda.get_device_name()
        winner = Winner(
            group, shape.head_dim, best, card, metadata.version("triton"), after, before
        )
        others = winners.get(gpu.capability, [])
        others = [x for x in others if (x.group, x.head_dim) != (group, shape.head_dim)]
        winners[gpu.capability] = sorted([*others, winner], key=lambda x: (x.head_dim, x.group))
        _write(file, winners)
        mean = geometric_mean(after.values())
        speedup = geometric_mean(before.values()) / mean
        yield Row(f"{shape} winner, every step", {"mean_us": mean, "speedup": speedup})


def tune(
    shape: str, trials: Trials, start: Tiling, stage: Stage, deadline: float
) -> Generator[Row, None, Tiling]:
    """Yield a row for each candidate, and return the best. `TimeoutError` at the deadline."""
    tolerance, times = TOLERANCE[trials.dtype], {}
    for value in dict.fromkeys([getattr(start, stage.field), *stage.candidates]):
        if time.monotonic() > deadline:
            raise TimeoutError
        change: dict[str, Any] = {stage.field: value}
        tiling, name = replace(start, **change), f"{shape} {stage.field} {value}"
        try:
            error = trials.error(tiling)
        except Exception as fault:  # Triton's compiler, ptxas and the driver share no base class
            if tiling == start:
                raise
            reason = str(fault).strip().rpartition("\n")[2][:200]
            yield Row(name, note=f"Skipped {name}: {type(fault).__name__}: {reason}")
            continue
        if tiling == start:
            spills = trials.spills()
        if error > tolerance:
            problem = f"it differs from torch by {error:.3g}, over {tolerance:g}"
            if tiling == start:
                raise ArithmeticError(f"{name} is the size to beat, and {problem}")
            yield Row(name, problem=problem)
        elif trials.spills() > spills:
            yield Row(name, note=f"Skipped {name}: it spills registers")
        else:
            mean = times[tiling] = geometric_mean(trials.microseconds(tiling, stage.steps).values())
            yield Row(name, {"mean_us": mean, "speedup": times[start] / mean, "error": error})
    best = min(times, key=times.__getitem__)
    return best if times[start] / times[best] >= _LEAST_GAIN else start


def _write(file: Path, winners: dict[int, list[Winner]]) -> None:
    """Whole or not at all, since servers read it and this process may be killed."""
    draft = file.with_name(f"{file.name}.new")
    write_json(draft, dict(sorted(winners.items())))
    draft.replace(file)
