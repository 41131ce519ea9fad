"""An 8-bit KV cache as plain bytes, since Triton has no e4m3 type below sm_89.

A format is known by its mantissa's bits: 3 for e4m3, and 2 for e5m2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FIRST_TO_CONVERT = 89
"""The compute capability from which one instruction widens two values."""

_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def as_stored(cache: Tensor) -> tuple[Tensor, int | None]:
    """What a kernel is given, and its format if that has 8 bits."""
    mantissa = _MANTISSAS.get(cache.dtype)
    return cache.view(torch.uint8) if mantissa else cache, mantissa


@triton.jit
def narrow(x, MANTISSA: tl.constexpr):
    """From float32 to the byte of the nearest finite value. A tie goes to the even one.

    NaN stays NaN, whose byte is the same in both formats.
    """
    largest: tl.constexpr = 448.0 if MANTISSA == 3 else 57344.0
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    byte = sign | nearest_code(x, MANTISSA, -6 if MANTISSA == 3 else -14, largest)
    return tl.where(x == x, byte, 0x7F).to(tl.uint8)


@triton.jit
def nearest_code(x, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr):
    """From float32 to the exponent and mantissa bits of a small float, without the sign."""
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + MIN_EXPONENT)
    # A power of two whose last place is worth one step, so that adding it does the rounding.
    ruler = (exponent + (23 - MANTISSA)) << 23
    steps = (size + ruler.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - ruler
    return ((exponent - (127 + MIN_EXPONENT)) << MANTISSA) + steps


@triton.jit
def widen(byte, MANTISSA: tl.constexpr, CONVERTS: tl.constexpr):
    """To float16, which holds every value of both formats."""
    if CONVERTS:
        wide = byte.to(tl.float8e4nv if MANTISSA == 3 else tl.float8e5, bitcast=True).to(tl.float16)
    elif MANTISSA == 2:
        wide = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:  # the sign fills the top two bits, of which one stays; the exponents' biases differ by 8
        bits = (byte.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    return wide


@triton.jit
def restore_nan(wide):
    """Shifts widen e4m3's NaN to 480. Times 140 that overflows float16, and 448 does not."""
    return wide + wide * tl.full([], 140.0, tl.float16) * tl.zeros([], tl.float16)
