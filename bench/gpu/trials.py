"""Checks and times attention at one shape of head, in any tiling, always on the same inputs."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.triton import attention
from aioinfer.kernels.triton.tiling import Tiling
from bench.gpu.attention import Group, paged_batch
from bench.gpu.comparison import error_of
from bench.gpu.parts import Options
from bench.gpu.timing import input_sets, seconds_per_call

# (new tokens, length). The timed steps are all whole tiles, which would hide a wrong edge.
_RAGGED = [(1, 5), (3, 140), (21, 40)]
_LONG_RAGGED = [(1, 5001), (8, 129), (301, 777), (45, 9001)]  # too slow for the interpreter
_WINDOW = 30


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.heads}/{self.kv_heads} x {self.head_dim}"


class _Check(NamedTuple):
    batch: Batch
    inputs: tuple[Tensor, Tensor, AttentionSpec]
    expected: Tensor


class Trials:
    def __init__(self, options: Options, shape: Shape, steps: dict[str, list[Group]]) -> None:
        self.dtype = torch.float16 if options.toy else torch.bfloat16  # the interpreter's is wrong
        self._device = options.device
        self._spec = AttentionSpec(scale=shape.head_dim**-0.5)
        self._steps: dict[str, tuple[Batch, list[tuple[Tensor, Tensor]]]] = {}
        self._checks: list[_Check] = []
        heads, kv_heads, head_dim = shape
        random = partial(torch.randn, dtype=self.dtype, device=options.device)

        for name, groups in steps.items():
            batch, slots = paged_batch(options, groups)
            tokens, keys = len(batch.tokens), sum(each.numel() for each in slots)
            size = 2 * (tokens * heads + keys * kv_heads) * head_dim * self.dtype.itemsize
            sets = [
                (random(tokens, heads, head_dim), random(keys, 2, kv_heads, head_dim))
                for _ in range(input_sets(options.device, size))
            ]
            self._steps[name] = batch, sets
            self._expect(batch, *sets[0], self._spec)

        sequences = _RAGGED if options.toy else _RAGGED + _LONG_RAGGED
        cases = Cases(torch.device(options.device), self.dtype)
        batch, cache = cases.batch(sequences, kv_heads, head_dim)
        queries = cases.normal(len(batch.tokens), heads, head_dim)
        for window in None, _WINDOW:
            self._expect(batch, queries, cache, replace(self._spec, window=window))

    def _expect(self, batch: Batch, queries: Tensor, cache: Tensor, spec: AttentionSpec) -> None:
        expected = reference.plan_attention(batch)(queries, cache, spec)
        self._checks.append(_Check(batch, (queries, cache, spec), expected))

    def error(self, tiling: Tiling) -> float:
        """The worst on any input. Raises whatever Triton does if the tiling does not compile."""
        attention._paged_attention.device_caches.clear()  # so that `spills` sees only this tiling
        errors = []
        for batch, inputs, expected in self._checks:
            output = attention.plan_attention(batch, tiling)(*inputs)
            errors.append(error_of(output, expected))
            output.fill_(torch.nan)  # or the next tiling may find the right answer in its memory
        return max(errors)

    def spills(self) -> int:
        """The registers that both tiles spilled in the last call of `error`."""
        if self._device == "cpu":
            return 0
        variants, *_ = attention._paged_attention.device_caches[torch.cuda.current_device()]
        return sum(variant.n_spills for variant in variants.values())

    def microseconds(self, tiling: Tiling, steps: Iterable[str]) -> dict[str, float]:
        times = {}
        for name in steps:
            batch, sets = self._steps[name]
            attend = attention.plan_attention(batch, tiling)
            calls = [partial(attend, queries, cache, self._spec) for queries, cache in sets]
            times[name] = round(1e6 * seconds_per_call(self._device, calls), 2)
        return times
