"""The kernels that a rank runs, by shape: `ctx.kernels[shape].activate(x, activation)`."""

from collections.abc import Mapping
from typing import Any

from aioinfer.kernels import Kernels
from aioinfer.kernels.shapes import KernelShape

KernelTable = Mapping[KernelShape, Kernels]
"""An entry has been checked only for the operation that its shape names."""


class UniformTable(dict[KernelShape, Kernels]):
    """A table in which one implementation serves every shape."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def __missing__(self, shape: KernelShape) -> Kernels:
        return self.setdefault(shape, self.kernels)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernels, name)
