"""What every format does: it names a matrix's stored tensors, and loads a rank's part of them."""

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
    """Unquantized, it is stored as [inputs, outputs]."""
    experts: int = 0
    """If it stacks that many, each of its tensors has them as a first dimension."""

    def key(self, suffix: str) -> str:
        """`up_proj.weight` and `up_proj.weight_scale` stack as `up_proj` and `up_proj_scale`."""
        if not self.experts:
            return f"{self.name}.{suffix}"
        return self.name + f"_{suffix}".removeprefix("_weight")

    def unquantized(self) -> dict[str, TensorSpec]:
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return {"weight": TensorSpec(FLOATS, (shape,))}


class Piece(NamedTuple):
    """Some rows of one matrix, or of one expert's. Its tensors are given whole, by suffix."""

    name: str
    tensors: dict[str, Tensor]
    rows: range


class Cut(NamedTuple):
    """Some of a matrix's inputs."""

    columns: range
    inputs: int
    fixed_width: bool = False
    """Padding may not depend on the weights, since they are to be stacked with other experts'."""


class Format(Struct, frozen=True, kw_only=True, tag=True):
    group: int | None = None
    """The inputs that share a scale. None if all of a row's do."""

    @property
    def layout(self) -> Layout:
        """What the kernels get."""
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
        """The pieces, one below the other."""
        raise NotImplementedError

    def imitate(self, weight: Tensor, cut: Cut) -> Quantized:
        """Noise from -0.02 to 0.02, laid out as `load` would lay out a checkpoint's."""
        raise NotImplementedError

    def nbytes(self, rows: int, cut: Cut) -> int:
        """Of what `load` returns."""
        raise NotImplementedError

    def check(self, matrix: StoredMatrix) -> None:
        """Refuse a shape that the format cannot hold."""

    def group_count(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))

    def run_length(self, cut: Cut) -> int:
        """Kernels want equally long runs of columns for each scale, so a cut group shortens all."""
        size, columns = self.group or cut.inputs, cut.columns
        bounds = range(columns.start + size - columns.start % size, columns.stop, size)[:2]
        return math.gcd(len(columns), *(bound - columns.start for bound in bounds))

    def runs(self, cut: Cut) -> Tensor:
        """The group of each such run."""
        starts = torch.arange(cut.columns.start, cut.columns.stop, self.run_length(cut))
        return starts // (self.group or cut.inputs)


class Stated(NamedTuple):
    """What a quantization_config says. Modules are spelled as it spells them."""

    format: Format
    skip: Sequence[str] = ()
    only: Sequence[str] | None = None
    """If it lists the quantized modules, no others are."""
    named: Sequence[tuple[Format, Sequence[str]]] = ()
    """Modules with a format of their own, which `only` need not list. The head is quantized only
    if it is among them."""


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
