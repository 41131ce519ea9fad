"""Keeps a NaN or an infinity from reaching the tokens before it.

Causal masking multiplies later tokens' values by 0, and 0 times NaN or infinity is NaN. So such a
value enters the matmul as 0, and reaches the tokens that do see it in another way. For attention,
that is done once, when the value is cached: its key is set to NaN, and the mask replaces the key's
scores for the tokens that do not see it.
"""

import triton
import triton.language as tl


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def nan_unless_finite(x):
    """Return NaN unless x is finite, and otherwise 0, which can be added to anything."""
    return x * tl.zeros([], x.dtype)


@triton.jit
def zero_unless_finite(x):
    return tl.where(is_finite(x), x, tl.zeros([], x.dtype))
