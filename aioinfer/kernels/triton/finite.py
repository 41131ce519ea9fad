"""Keeps a value that is not finite from the tokens before it.

A tile's product multiplies the later tokens' values by 0, and 0 times NaN or infinity is NaN. So
such a value goes into the product as 0, and reaches the tokens that do see it by another way. For
attention, that is done once, as the value is cached: its key is made NaN, and a mask replaces the
key's scores wherever it is not seen.
"""

import triton
import triton.language as tl


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def nan_unless_finite(x):
    """0 for a finite value, so that adding it to another changes nothing."""
    return x * tl.zeros([], x.dtype)


@triton.jit
def zero_unless_finite(x):
    return tl.where(is_finite(x), x, tl.zeros([], x.dtype))
