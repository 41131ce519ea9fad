"""Loads the fast kernels, and trusts each only once it matches the reference on this device."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from aioinfer.errors import ConfigError, FaultError
from aioinfer.kernels import Kernels, reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.native import Native
from aioinfer.kernels.shapes import KernelShape
from aioinfer.machine import toolchain
from aioinfer.machine.device import Device

log = logging.getLogger(__name__)

KERNELS = tuple(name for name in vars(Kernels) if not name.startswith("_"))

TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    # Values that all but agree may be rounded to neighbours in an 8-bit cache.
    torch.float8_e4m3fn: 1 / 8,
    torch.float8_e5m2: 1 / 4,
}
"""The norm of a row's error, as a part of the row's own."""
LOGITS_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
"""Likewise for a token's `centered` logits, after the roundings of a whole model."""


def load_triton(device: Device, dtype: torch.dtype) -> Kernels:
    if device.id.type == "cuda":
        toolchain.require_compiler()
    elif dtype == torch.bfloat16 and device.id.type == "cpu":
        raise ConfigError(
            "On a CPU, Triton's kernels run in its interpreter, which multiplies bfloat16 wrongly. "
            "Use --dtype float32 or float16, or --kernels torch."
        )
    elif not device.is_gpu:
        log.warning("VERY SLOW: on a CPU, Triton's kernels run in its interpreter, for testing.")
    from aioinfer.kernels import triton

    return triton


def load_native() -> Native:
    kernels, cases = Native(), Cases(torch.device("cpu"), torch.float32)
    x, weight = cases.normal(11, 50), cases.normal(45, 50).bfloat16()
    if not torch.allclose(kernels.matrix(weight, None)(x), x @ weight.float().T, atol=1e-4):
        raise ArithmeticError("a matrix product differs from torch's")
    return kernels


@dataclass(frozen=True)
class KernelCheck:
    device: Device
    dtype: torch.dtype
    cache_dtype: torch.dtype | None = None
    on_progress: Callable[[], None] = lambda: None

    def fault(self, kernels: Kernels, shape: KernelShape, seed: int = 0) -> str | None:
        """What is wrong with the kernel at that shape, if anything.

        Give each of a shape's candidates another seed. One that leaves some output unwritten could
        otherwise find the right answer in memory that the last check freed.
        """
        name = shape.kernel
        if getattr(kernels, name) is getattr(reference, name):
            return None
        try:
            fault = self._difference(kernels, shape, seed)
        except Exception as error:  # Triton's compiler, ptxas and the driver share no base
            fault = describe(error)
        if fault is not None:
            # First, since the next call to a device in trouble may abort or never return.
            log.warning("The kernel %s failed its check: %s. It ran as %s.", name, fault, shape)
            require_sound(self.device, f"The kernel {name} failed its check: {fault}")
        return fault

    def faults(self, kernels: Kernels, shapes: Iterable[KernelShape]) -> dict[str, str]:
        """The first fault of each operation that has one, by the operation's name."""
        faults: dict[str, str] = {}
        for shape in sorted(shapes, key=repr):
            if shape.kernel not in faults and (fault := self.fault(kernels, shape)) is not None:
                faults[shape.kernel] = fault
        return faults

    def _difference(self, kernels: Kernels, shape: KernelShape, seed: int) -> str | None:
        found, wanted = (
            shape.results(each, Cases(self.device.id, self.dtype, seed, self.cache_dtype))
            for each in (kernels, reference)
        )
        for ours, right in zip(found, wanted, strict=True):
            self.on_progress()
            if (ours.shape, ours.dtype) != (right.shape, right.dtype) or not right.numel():
                return f"it made {ours.dtype} {[*ours.shape]}, and torch {[*right.shape]}"
            if not right.is_floating_point():
                if not torch.equal(ours, right):
                    return f"it differs from torch's on {self.device.name}"
                continue
            # A float32 result of 16-bit inputs is only as exact as those.
            tolerance = max(TOLERANCE[right.dtype], TOLERANCE[self.dtype])
            if self.dtype != torch.float32:
                tolerance = max(tolerance, shape.min_tolerance)
            if (error := float(row_errors(ours, right).max())) > tolerance:
                return f"a row differs from torch's by {error:.2%} on {self.device.name}"
        return None


def row_errors(ours: Tensor, right: Tensor) -> Tensor:
    """The norm of each row's error over the row's own. Infinite where only one has a NaN."""
    ours, right = ours.float(), right.float()
    same = (ours == right) | (ours.isnan() & right.isnan())
    errors = (ours - right).masked_fill_(same, 0).norm(dim=-1)
    sizes = right.nan_to_num(0, 0, 0).norm(dim=-1).clamp_(min=torch.finfo().tiny)
    return torch.nan_to_num(errors / sizes, torch.inf, torch.inf)


def centered(logits: Tensor) -> Tensor:
    """Their mean changes no probability, and may be large enough to hide an error."""
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


def require_sound(device: Device, cause: str) -> None:
    """An illegal address or a trap is sticky: every later call in this process fails with it."""
    try:
        device.synchronize()
    except RuntimeError as error:
        raise FaultError(
            f"{cause}. It left {device.name} unusable to this process, so nothing can fall back. "
            "Start with --kernels torch."
        ) from error


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"
