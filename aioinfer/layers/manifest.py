"""What one rank's layers ask for as they are built. Nothing else describes a model's tensors."""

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
    """What a rank multiplies as one matrix: rows of stored ones, stacked, and cut alike."""

    parts: tuple[Part, ...]
    columns: range

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def inputs(self) -> int:
        """Of the whole matrices."""
        return self.parts[0].matrix.inputs


@dataclass
class Manifest:
    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    """Whole, by name. Unless the builder knew what is stored, expert 0 stands for all."""
    matrices: dict[str, StoredMatrix] = field(default_factory=dict)
    """Those that may be quantized, by name, and likewise."""
    linears: list[Projection] = field(default_factory=list)
    """What every token goes through, which is what an adapter may change."""
    caches: list[CacheSpec] = field(default_factory=list)
    kernels: set[KernelShape] = field(default_factory=set)
    quantized_head: KernelShape | None = None
    """The product of `lm_head`, if that is quantized."""
    parameters: int = 0
    """This rank's, as are the sizes below."""
    quantized_parameters: int = 0
    quantized_bytes: int = 0
    widest: int = 0
    """The most outputs that one token has in any layer."""
    active_bytes: int = 0
    """Of the matrices that one token goes through before the head, in 16 bits if unquantized."""
    drafter: "Manifest | None" = None
    """Its caches, kernels and parameters count here too."""

    @property
    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each stored matrix in `linears`."""
        matrices = (part.matrix for linear in self.linears for part in linear.parts)
        return {matrix.name: (matrix.outputs, matrix.inputs) for matrix in matrices}
