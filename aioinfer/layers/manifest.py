"""What one rank's layers ask for as they are built. Nothing else describes a model's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.kernels.shapes import KernelShape
from aioinfer.quantization.format import StoredMatrix
from aioinfer.specs.cache import CacheSpec


class Part(NamedTuple):
    matrix: StoredMatrix
    rows: range


class Projection(NamedTuple):
    """One matrix as a rank multiplies it: rows of stored matrices, stacked, over some columns."""

    parts: tuple[Part, ...]
    columns: range

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def inputs(self) -> int:
        """The number of inputs before any split."""
        return self.parts[0].matrix.inputs


@dataclass
class Manifest:
    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    """The stored tensors, unsplit. If the stored names were unknown, expert 0 stands for all."""
    matrices: dict[str, StoredMatrix] = field(default_factory=dict)
    """The stored matrices that may be quantized. Expert 0 may stand for all here too."""
    linears: list[Projection] = field(default_factory=list)
    """The projections that every token goes through. Only these can have LoRA adapters."""
    experts: list[tuple[Callable[[int], Projection], int]] = field(default_factory=list)
    """For each product of routed experts, the projection of an expert, and their number."""
    caches: list[CacheSpec] = field(default_factory=list)
    kernels: set[KernelShape] = field(default_factory=set)
    quantized_head: KernelShape | None = None
    """The product of `lm_head`, if that is quantized."""
    parameters: int = 0
    """The number of parameters on this rank. The sizes below are also per rank."""
    quantized_parameters: int = 0
    quantized_bytes: int = 0
    host_bytes: int = 0
    """The size of the tables that stay in host memory, which `parameters` does not count."""
    widest: int = 0
    """The most outputs that one token has in any layer."""
    active_bytes: int = 0
    """The bytes of the matrices that a token goes through before the head, 2 per dense value."""
    drafter: "Manifest | None" = None
    """The drafter's own manifest. This manifest includes its caches, kernels and parameters."""

    @property
    def all_experts(self) -> list[tuple[Callable[[int], Projection], int]]:
        return self.experts + (self.drafter.experts if self.drafter else [])

    @property
    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each stored matrix in `linears`."""
        matrices = (part.matrix for linear in self.linears for part in linear.parts)
        return {matrix.name: (matrix.outputs, matrix.inputs) for matrix in matrices}
