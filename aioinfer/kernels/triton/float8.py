"""An 8-bit KV cache as plain bytes, since Triton has no e4m3 type below sm_89.

A format is identified by its number of mantissa bits: 3 for e4m3, and 2 for e5m2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FIRST_TO_CONVERT = 89
"""The first compute capability that has an instruction to convert FP8 to float16."""

_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def as_stored(cache: Tensor) -> tuple[Tensor, int | None]:
    """Return the cache as a kernel takes it, and its mantissa bits if it is FP8."""
    mantissa = _MANTISSAS.get(cache.dtype)
    return cache.view(torch.uint8) if mantissa else cache, mantissa


@triton.jit
def store_entry(to, values, live, FLOAT8: tl.constexpr):
    """Store float32 values in a cache of any type. `FLOAT8` is from `as_stored`."""
    if FLOAT8 is not None:
        values = narrow(values, FLOAT8)
    tl.store(to, values, live)


@triton.jit
def narrow(x, MANTISSA: tl.constexpr):
    """Convert float32 to the byte of the nearest finite FP8 value. Ties round to even.

    NaN stays NaN, whose byte is the same in both formats.
    """
    largest: tl.constexpr = 448.0 if MANTISSA == 3 else 57344.0
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    byte = sign | nearest_code(x, MANTISSA, -6 if MANTISSA == 3 else -14, largest)
    return tl.where(x == x, byte, 0x7F).to(tl.uint8)


@triton.jit
def nearest_code(x, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr):
    """Round float32 to a small float's exponent and mantissa bits, without the sign."""
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + MIN_EXPONENT)
    # The last place of this power of two is one step of the small float, so adding it rounds.
    magic = (exponent + (23 - MANTISSA)) << 23
    steps = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    return ((exponent - (127 + MIN_EXPONENT)) << MANTISSA) + steps


@triton.jit
def widen(byte, MANTISSA: tl.constexpr, CONVERTS: tl.constexpr):
    """Convert FP8 bytes to float16, which holds every value of both formats."""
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
    """Turn 480, which the shifts make of e4m3's NaN, back into NaN.

    480 times 140 overflows float16, and 448, the largest finite value, times 140 does not.
    """
    return wide + wide * tl.full([], 140.0, tl.float16) * tl.zeros([], tl.float16)
