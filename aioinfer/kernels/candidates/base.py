"""What the candidates of every kind of shape have in common."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from aioinfer.config.attention import Backend
from aioinfer.kernels import Kernels, reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import TORCH, Candidate
from aioinfer.kernels.triton.tiling import Gpu

TRITON = "triton"

CAPTURABLE_IN_TORCH = frozenset(
    {
        "activate",
        "add_rms_norm",
        "gated_rms_norm",
        "look_up",
        "multiply",
        "rope_and_cache",
        "route",
        "sample",
    }
)
"""The operations whose torch versions a CUDA graph can hold. The others plan on the host."""

Settings = Mapping[str, str]
"""One option for each of some knobs, both by name. The other knobs keep their defaults."""

_COLD_BYTES = 256 << 20  # a few times any GPU's L2 cache
_MAX_INPUT_SETS = 64


@dataclass(frozen=True)
class Target:
    """All that a shape's candidates depend on besides the shape."""

    triton: Kernels
    gpu: Gpu
    dtype: torch.dtype
    cache_dtype: torch.dtype
    attention_backend: Backend | None = None


class Knob(NamedTuple):
    """Something that `aioinfer tune` may change. No option changes more than the rounding."""

    name: str
    options: Collection[str]
    steps: Sequence[str]
    """The names of the timed steps that judge the options."""


class Candidates:
    """Triton's kernel and then torch's, with nothing to tune. Subclasses offer more."""

    def __init__(self, shape: KernelShape, target: Target) -> None:
        self.shape = shape
        self.target = target

    def ranked(self, winner: Settings) -> list[Candidate]:
        """The last candidate is the reference. `winner` has what tuning found, if anything."""
        tuned = [self.with_settings(winner)] if winner else []
        return [*tuned, *self.defaults()]

    def defaults(self) -> list[Candidate]:
        return [Candidate(TRITON, getattr(self.target.triton, self.shape.kernel)), self.reference()]

    def reference(self) -> Candidate:
        operation = self.shape.kernel
        return Candidate(TORCH, getattr(reference, operation), operation in CAPTURABLE_IN_TORCH)

    def knobs(self) -> list[Knob]:
        return []

    def allows(self, settings: Settings) -> bool:
        options = {knob.name: knob.options for knob in self.knobs()}
        return all(option in options.get(name, ()) for name, option in settings.items())

    def with_settings(self, settings: Settings) -> Candidate:
        """The first default candidate, with those knobs turned."""
        raise NotImplementedError

    def timed_calls(
        self, step: str, function: Callable[..., Any], cases: Cases
    ) -> list[Callable[[], object]]:
        """Calls of a candidate's function that do one step's work, each on inputs of its own."""
        raise NotImplementedError


def tuned_name(settings: Settings) -> str:
    """Ranks compare candidates by name, so a name spells out all settings."""
    return f"tuned ({', '.join(f'{name}={option}' for name, option in sorted(settings.items()))})"


def input_sets(cases: Cases, nbytes: int) -> int:
    """How many inputs of this size to take in turn, so that none is still cached when reused."""
    return min(-(-_COLD_BYTES // nbytes), _MAX_INPUT_SETS) if cases.pipelined else 1
