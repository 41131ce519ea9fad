"""How the sampler's programs divide a row of logits into slices.

The programs take runs of 32 tokens in rotation. Common tokens have neighbouring ids, so contiguous
slices would leave nearly all the likely tokens to the first program.
"""

import triton
import triton.language as tl

SLICE = tl.constexpr(1024)


@triton.jit
def read_slice(logits, seq, part, VOCAB: tl.constexpr, SLICES: tl.constexpr):
    """Return the ids and their logits. NaN, and ids past the vocabulary, read as -inf."""
    index = tl.arange(0, SLICE)
    token = (index // 32 * SLICES + part) * 32 + index % 32
    values = tl.load(logits + seq * VOCAB + token, token < VOCAB, other=-float("inf"))
    return token, tl.where(values == values, values, -float("inf"))


@triton.jit
def scaled(values, temperature):
    """Apply the temperature with IEEE rounding, so that every kernel and torch agree exactly."""
    return values * tl.div_rn(1.0, temperature)
