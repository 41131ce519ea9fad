"""How the sampler's programs share a line of logits.

They are dealt runs of 32 tokens in turn. Common tokens have neighbouring ids, so contiguous slices
would leave nearly all the likely ones to the first program.
"""

import triton
import triton.language as tl

SLICE = tl.constexpr(1024)


@triton.jit
def read_slice(logits, line, part, VOCAB: tl.constexpr, SLICES: tl.constexpr):
    """Return the ids and their logits. NaN, and ids past the vocabulary, read as -inf."""
    index = tl.arange(0, SLICE)
    token = (index // 32 * SLICES + part) * 32 + index % 32
    values = tl.load(logits + line * VOCAB + token, token < VOCAB, other=-float("inf"))
    return token, tl.where(values == values, values, -float("inf"))


@triton.jit
def scaled(values, temperature):
    """Rounded exactly, so that every kernel, and torch, gives a token the very same score."""
    return values * tl.div_rn(1.0, temperature)
