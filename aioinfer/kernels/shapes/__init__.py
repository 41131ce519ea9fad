"""The sizes at which a rank calls each kernel, and the calls that check it at those sizes.

To add an operation, add a subclass of `KernelShape` to the file for its subject. Layers record the
shapes that they use, and the start-up check runs whatever has been recorded.
"""

from collections.abc import Iterator

from msgspec import Struct
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases


class KernelShape(Struct, frozen=True, cache_hash=True):
    """An operation's sizes. Shapes compare by value, so identical layers record only one."""

    @property
    def kernel(self) -> str:
        """The name of the method of `Kernels` that this shape is for."""
        raise NotImplementedError

    @property
    def min_tolerance(self) -> float:
        """A wider tolerance, for a kernel whose 16-bit error is more than a few roundings."""
        return 0.0

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        """Call the kernel in each variant that serving compiles, on inputs drawn from `cases`.

        Each row of a result (its last dimension) is compared with the reference's by relative
        norm, and integers exactly. Leave out padding, whose values are undefined.
        """
        raise NotImplementedError
