"""Loads the fast kernels, and trusts each only once it matches the reference on this device."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import unwrap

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
_ROUNDING_KERNELS = "multiply", "fused_moe", "plan_attention", "plan_sparse_attention"

TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    # Values that nearly agree may round to neighbouring codes in an 8-bit cache.
    torch.float8_e4m3fn: 1 / 8,
    torch.float8_e5m2: 1 / 4,
}
"""The largest error of a kernel's result: the norm of a row's error over the norm of the row."""
LOGITS_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
"""The same measure for a token's `centered` logits, after the rounding of a whole model."""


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


def load_native(rounds_inputs: bool = False) -> Native:
    kernels = Native(rounds_inputs)
    cases = Cases(torch.device("cpu"), torch.float32)
    x = cases.normal(11, 50).bfloat16().float()
    for dtype in torch.bfloat16, torch.float16:
        weight = cases.normal(45, 50).to(dtype)
        if not torch.allclose(kernels.matrix(weight, None)(x), x @ weight.float().T, atol=1e-4):
            raise ArithmeticError("a matrix product differs from torch's")
    return kernels


@dataclass(frozen=True)
class KernelCheck:
    device: Device
    dtype: torch.dtype
    cache_dtype: torch.dtype | None = None
    on_progress: Callable[[], None] = lambda: None
    rounds_inputs: bool = False
    """Whether the C kernels may round float32 inputs to bfloat16 for a dot product."""

    def fault(self, kernels: Kernels, shape: KernelShape, seed: int = 0) -> str | None:
        """Check a kernel against the reference at one shape. Return what is wrong, if anything.

        Give each of a shape's candidates another seed. A candidate that leaves some output
        unwritten could otherwise find the right answer in memory that the last check freed.
        """
        name = shape.kernel
        if unwrap(getattr(kernels, name)) is getattr(reference, name):
            return None
        try:
            fault = self._difference(kernels, shape, seed)
        except Exception as error:  # Triton's compiler, ptxas and the driver share no base
            fault = describe(error)
        if fault is not None:
            # Log first, since the next call to a device in trouble may abort or never return.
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
        for actual, expected in zip(found, wanted, strict=True):
            self.on_progress()
            is_alike = actual.shape == expected.shape and actual.dtype == expected.dtype
            if not (is_alike and expected.numel()):
                return f"it made {actual.dtype} {[*actual.shape]}, and torch {[*expected.shape]}"
            if not expected.is_floating_point():
                if not torch.equal(actual, expected):
                    return f"it differs from torch's on {self.device.name}"
                continue
            # A float32 result of 16-bit inputs is only as exact as those.
            tolerance = max(TOLERANCE[expected.dtype], TOLERANCE[self.dtype])
            if self.rounds_inputs and shape.kernel in _ROUNDING_KERNELS:
                tolerance = max(tolerance, TOLERANCE[torch.bfloat16])
            if self.dtype != torch.float32:
                tolerance = max(tolerance, shape.min_tolerance)
            if (error := float(row_errors(actual, expected).max())) > tolerance:
                return f"a row differs from torch's by {error:.2%} on {self.device.name}"
        return None


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The norm of each row's error over the row's norm. Infinite if only one side has a NaN."""
    actual, expected = actual.float(), expected.float()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (actual - expected).masked_fill_(same, 0).norm(dim=-1)
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=-1).clamp_(min=torch.finfo().tiny)
    return torch.nan_to_num(errors / sizes, torch.inf, torch.inf)


def centered(logits: Tensor) -> Tensor:
    """Subtract the logits' mean, which changes no probability but could hide an error."""
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


def require_sound(device: Device, cause: str) -> None:
    """Raise `FaultError` if the device is unusable after a failure.

    An illegal address or a trap is sticky: every later call in this process fails with it.
    """
    try:
        device.synchronize()
    except RuntimeError as error:
        raise FaultError(
            f"{cause}. It left {device.name} unusable to this process, so nothing can fall back. "
            "Start with --kernels torch."
        ) from error


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"
