"""The interface of a format: it names a matrix's stored tensors, and loads a rank's part."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, Shape, TensorSpec
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.quantized import Layout, Quantized

HEAD = "lm_head"
SCALES = ("F16", "BF16", "F32")

Upload = Callable[[Tensor], Tensor]
"""Brings a window of a stored tensor to the rank's device. The result may still be that window."""


class StoredMatrix(NamedTuple):
    """A matrix of the checkpoint, whole."""

    name: str
    outputs: int
    inputs: int
    transposed: bool = False
    """Whether the unquantized weight is stored as [inputs, outputs].

    Stacked experts may then be stored either way, in FP8 too, and their shape tells which.
    """
    experts: int = 0
    """The number of experts stacked along its tensors' first dimension, or 0."""

    def key(self, suffix: str) -> str:
        """`up_proj.weight` and `up_proj.weight_scale` stack as `up_proj` and `up_proj_scale`."""
        if not self.experts:
            return f"{self.name}.{suffix}"
        return self.name + f"_{suffix}".removeprefix("_weight")

    @property
    def orienting_stack(self) -> "StoredMatrix | None":
        """For a square stack that may be transposed, the layer's other stack, whose shape tells."""
        if not (self.transposed and self.experts and self.outputs == self.inputs):
            return None
        layer, _, own = self.name.rpartition(".")
        if own == "down_proj":
            return self._replace(name=f"{layer}.gate_up_proj", outputs=2 * self.inputs)
        return self._replace(name=f"{layer}.down_proj", inputs=self.outputs // 2)

    def unquantized(self) -> dict[str, TensorSpec]:
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return {"weight": TensorSpec(FLOATS, (shape,))}


class Piece(NamedTuple):
    """Some rows of one matrix, or of one expert's. Its tensors are given whole, by suffix."""

    name: str
    tensors: dict[str, Tensor]
    rows: range


class Cut(NamedTuple):
    """The range of a matrix's inputs that a rank holds."""

    columns: range
    inputs: int
    fixed_width: bool = False
    """Set for an expert, whose width must equal the other experts' whatever its values are."""


class Format(Struct, frozen=True, kw_only=True, tag=True):
    group: int | None = None
    """The number of inputs that share a scale. None if a whole row shares one."""

    @property
    def layout(self) -> Layout:
        """The layout in which the kernels get this format's matrices."""
        raise NotImplementedError

    @property
    def may_refuse(self) -> bool:
        """Whether stored values or types can make `load` fail, or change its result's layout."""
        return False

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        """The tensors that hold a matrix, by suffix. There are none if it is stored unquantized.

        `stored` has the checkpoint's names. If it is empty, the format's usual tensors are given.
        """
        raise NotImplementedError

    def load(self, pieces: Sequence[Piece], cut: Cut, upload: Upload) -> Quantized:
        """Load the pieces as one matrix, each below the one before."""
        raise NotImplementedError

    def imitate(self, weight: Tensor, cut: Cut) -> Quantized:
        """Quantize random weights from -0.02 to 0.02, in the layout that `load` would give."""
        raise NotImplementedError

    def nbytes(self, rows: int, cut: Cut) -> int:
        """The size of what `load` returns."""
        raise NotImplementedError

    def check(self, matrix: StoredMatrix) -> None:
        """Refuse a shape that the format cannot hold."""

    def group_count(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))

    def run_length(self, cut: Cut) -> int:
        """The columns per scale. Kernels need equal runs, so one split group shortens them all."""
        size = self.group or cut.inputs
        columns = cut.columns
        bounds = range(columns.start + size - columns.start % size, columns.stop, size)[:2]
        return math.gcd(len(columns), *(bound - columns.start for bound in bounds))

    def runs(self, cut: Cut) -> Tensor:
        """The stored group that each run of `run_length` columns belongs to."""
        starts = torch.arange(cut.columns.start, cut.columns.stop, self.run_length(cut))
        return starts // (self.group or cut.inputs)


class Stated(NamedTuple):
    """What a quantization_config says. Modules are spelled as it spells them."""

    format: Format
    skip: Sequence[str] = ()
    only: Sequence[str] | None = None
    """The only modules that are quantized, if the config lists them."""
    named: Sequence[tuple[Format, Sequence[str]]] = ()
    """Modules with a format of their own, which `only` need not list. The head is quantized only
    if it is among them."""
    exact: bool = False
    """Whether a listed module stands only for itself, and not for the modules inside it."""


def one_of(dtypes: tuple[str, ...], *shapes: Shape) -> TensorSpec:
    return TensorSpec(dtypes, shapes)


def window(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedError(
            f"in its quantization_config, {setting} is {value!r}, and only "
            f"{' or '.join(map(repr, supported))} is supported"
        )
