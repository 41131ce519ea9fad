"""The fastest that this device moves bytes and multiplies matrices, measured on random data."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.gpu.parts import Options
from bench.gpu.timing import seconds_per_call
from bench.report import Row


@dataclass(frozen=True, slots=True)
class Ceilings:
    bytes_per_s: float
    """Read and written."""
    flops_per_s: float

    def least_seconds(self, size: int, flops: int) -> float:
        return max(size / self.bytes_per_s, flops / self.flops_per_s)


def random(options: Options, *shape: int) -> Tensor:
    """In the model's precision. Zeros would hide wrong indexing, and run faster than real data."""
    return torch.randn(shape, dtype=getattr(torch, options.model.dtype), device=options.device)


def measure_ceilings(options: Options) -> Ceilings:
    values, side = (2**20, 256) if options.toy else (2**29, 8192)
    source = random(options, values)
    target = torch.empty_like(source)
    # The driver's copy and a kernel's may differ, and the ceiling is the faster.
    copy = min(
        seconds_per_call(options.device, [lambda: target.copy_(source)]),
        seconds_per_call(options.device, [lambda: torch.neg(source, out=target)]),
    )
    left, right, product = random(options, 3, side, side)
    matmul = seconds_per_call(options.device, [lambda: torch.mm(left, right.T, out=product)])
    return Ceilings(2 * source.nbytes / copy, 2 * side**3 / matmul)


def run(options: Options) -> Iterator[Row]:
    ceilings = measure_ceilings(options)
    yield Row("copy", {"gb_per_s": ceilings.bytes_per_s / 1e9})
    yield Row(f"{options.model.dtype} matmul", {"tflops_per_s": ceilings.flops_per_s / 1e12})
