"""Loads the fast kernels, and trusts them only once they match the reference on this device."""

import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from aioinfer.checkpoint.sharding import Shard
from aioinfer.device import Device
from aioinfer.errors import ConfigError
from aioinfer.kernels import Kernels, reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.native import Native
from aioinfer.kernels.shard_cases import kernel_results
from aioinfer.machine import toolchain
from aioinfer.messages import Speculation

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the error in a value, as a part of that value's size plus one."""
# Values that differ by as much may be rounded to neighbours in an 8-bit cache.
_CACHE_TOLERANCE = {torch.float8_e4m3fn: 1 / 8, torch.float8_e5m2: 1 / 4}
_CPU = torch.device("cpu")


def load_triton(
    shard: Shard,
    dtype: torch.dtype,
    device: Device,
    on_progress: Callable[[], None],
    adapter_rank: int = 0,
    speculation: Speculation | None = None,
    cache_dtype: torch.dtype | None = None,
) -> tuple[Kernels, str | None]:
    """Return the kernels, or else the reference and what is wrong with them.

    `adapter_rank` is the highest that an adapter may have, or 0 if adapters are off.
    """
    if device.id.type == "cuda":
        toolchain.require_compiler()
    elif dtype == torch.bfloat16:
        raise ConfigError(
            "On a CPU, Triton's kernels run in its interpreter, which multiplies bfloat16 wrongly. "
            "Use --dtype float32 or float16, or --kernels torch."
        )
    else:
        log.warning("VERY SLOW: on a CPU, Triton's kernels run in its interpreter, for testing.")

    def load() -> Kernels:
        from aioinfer.kernels import triton

        return triton

    return _checked(load, shard, dtype, device, on_progress, adapter_rank, speculation, cache_dtype)


def load_native(shard: Shard, device: Device, adapter_rank: int) -> tuple[Kernels, str | None]:
    """Likewise. What they leave to the reference is not checked."""
    spec = msgspec.structs.replace(shard.spec, head=None, experts=None, quantization=None)
    headless = replace(shard, spec=spec)

    def load() -> Kernels:
        kernels, cases = Native(), Cases(_CPU, torch.float32)
        x, weight = cases.normal(11, 50), cases.normal(45, 50).bfloat16()
        if not torch.allclose(kernels.matrix(weight, None)(x), x @ weight.float().T, atol=1e-4):
            raise ArithmeticError("a matrix product differs from torch's")
        return kernels

    return _checked(load, headless, torch.float32, device, lambda: None, adapter_rank, None)


def _checked(
    load: Callable[[], Kernels],
    shard: Shard,
    dtype: torch.dtype,
    device: Device,
    on_progress: Callable[[], None],
    adapter_rank: int,
    speculation: Speculation | None,
    cache_dtype: torch.dtype | None = None,
) -> tuple[Kernels, str | None]:
    try:
        kernels = load()
        # The reference runs on the host, to keep library code that only it uses off the GPU.
        on_host, on_device = (Cases(id, dtype, cache_dtype=cache_dtype) for id in (_CPU, device.id))
        wanted = kernel_results(reference, shard, on_host, adapter_rank, speculation)
        found = kernel_results(kernels, shard, on_device, adapter_rank, speculation)
        for (name, right), (_, ours) in zip(wanted, found, strict=True):
            on_progress()
            if (error := _difference(ours.cpu(), right)) is not None:
                return reference, f"{name} differs from torch's by {error:.3g} on {device.name}"
    except Exception as error:  # Triton's compiler, ptxas and the driver share no base class
        return reference, f"{type(error).__name__}: {str(error).strip()}"
    return kernels, None


def _difference(ours: Tensor, right: Tensor) -> float | None:
    """The largest, unless all are within the type's tolerance."""
    tolerance = TOLERANCE.get(right.dtype, 0)
    if right.dtype in _CACHE_TOLERANCE:
        ours, right, tolerance = ours.float(), right.float(), _CACHE_TOLERANCE[right.dtype]
    if torch.allclose(ours, right, tolerance, tolerance, equal_nan=True):
        return None
    return float((ours - right).abs().max())
