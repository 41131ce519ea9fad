"""The kernels that a rank runs, by shape: `ctx.kernels[shape].activate(x, activation)`."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from aioinfer.kernels import Kernels
from aioinfer.kernels.shapes import KernelShape

KernelTable = Mapping[KernelShape, Kernels]
"""An entry has been checked only for the operation that its shape names."""

TORCH = "torch"


class Candidate(NamedTuple):
    """One way to run an operation at one shape."""

    name: str
    function: Callable[..., Any]
    """The function has the signature of the method of `Kernels` that the shape names."""
    capturable: bool = True
    """Whether a CUDA graph can hold the function's work."""

    def for_shape(self, shape: KernelShape) -> Kernels:
        """The shape's entry in a `KernelTable`."""
        return cast(Kernels, SimpleNamespace(**{shape.kernel: self.function}))


class UniformTable(dict[KernelShape, Kernels]):
    """A table in which one implementation serves every shape."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def __missing__(self, shape: KernelShape) -> Kernels:
        return self.setdefault(shape, self.kernels)
