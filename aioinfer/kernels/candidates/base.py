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
        "compress_and_cache",
        "embed_ngrams",
        "gated_rms_norm",
        "hyper_connect",
        "inject_and_norm",
        "look_up",
        "merge_attention",
        "merge_candidates",
        "mix_streams",
        "multiply",
        "norm_and_rotate",
        "rope_and_cache",
        "rope_heads",
        "route",
        "sample",
    }
)
"""The operations that can fall back to torch without losing the CUDA graphs.

Graphs never hold `sample` and `look_up`. The operations that are missing here plan on the host.
"""

Settings = Mapping[str, str]
"""The chosen option of some knobs, by the knob's name. The other knobs keep their defaults."""

_COLD_BYTES = 256 << 20  # a few times any GPU's L2 cache
_MAX_INPUT_SETS = 64


@dataclass(frozen=True)
class Target:
    """The card, dtypes and flags that a shape's candidates depend on."""

    triton: Kernels
    gpu: Gpu
    dtype: torch.dtype
    cache_dtype: torch.dtype
    attention_backend: Backend | None = None


class Knob(NamedTuple):
    """A setting that `aioinfer tune` may change. No option changes a result beyond rounding."""

    name: str
    options: Collection[str]
    steps: Sequence[str]
    """The names of the steps on which the options are timed."""


class Candidates:
    """One shape's candidates: Triton's kernel, then torch's. Subclasses add more, and knobs."""

    def __init__(self, shape: KernelShape, target: Target) -> None:
        self.shape = shape
        self.target = target

    def ranked(self, winner: Settings) -> list[Candidate]:
        """The candidates, best first and ending in the reference. `winner` is tuning's result."""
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
        """Return the first default candidate, with these settings applied."""
        raise NotImplementedError

    def timed_calls(
        self, step: str, function: Callable[..., Any], cases: Cases
    ) -> list[Callable[[], object]]:
        """Return calls of a candidate's function that each do one step, on separate inputs."""
        raise NotImplementedError


def tuned_name(settings: Settings) -> str:
    """Ranks compare candidates by name, so a name spells out all settings."""
    return f"tuned ({', '.join(f'{name}={option}' for name, option in sorted(settings.items()))})"


def input_sets(cases: Cases, nbytes: int) -> int:
    """How many copies of an input to cycle through, so that none is in L2 when it is reused."""
    return min(-(-_COLD_BYTES // nbytes), _MAX_INPUT_SETS) if cases.pipelined else 1
