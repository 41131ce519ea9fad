"""Turns a tile of quantized weights into 16-bit numbers, in registers.

A GPU converts integers to floats far more slowly than it reads them, so these only move bits.
"""

import triton
import triton.language as tl


@triton.jit
def decode_int4(words, zeros, scales, HALF: tl.constexpr):
    """From [outputs, depth / 8] words, and [outputs, spans] of the others, to [outputs, depth]."""
    OUTPUTS: tl.constexpr = words.shape[0]
    DEPTH: tl.constexpr = 8 * words.shape[1]
    SPANS: tl.constexpr = scales.shape[1]
    # The last four bits of 128 in bfloat16, and of 1024 in float16, count in ones.
    BASE: tl.constexpr = 0x4300 if HALF.is_bf16() else 0x6400
    # Joins, unlike a broadcast shift, let Triton keep each word in the thread that multiplies it.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = tl.permute(tl.reshape(pairs, [OUTPUTS, DEPTH // 32, 4, 4]), 0, 1, 3, 2)
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    codes = (codes & 15 | BASE).to(HALF, bitcast=True)
    codes = tl.reshape(codes, [OUTPUTS, SPANS, DEPTH // SPANS])
    codes -= (zeros | BASE).to(tl.int16).to(HALF, bitcast=True)[:, :, None]
    return tl.reshape(codes.to(scales.dtype) * scales[:, :, None], [OUTPUTS, DEPTH])


@triton.jit
def decode_float8(bits, HALF: tl.constexpr):
    """From int8. Before sm_89, Triton has no e4m3 type.

    The sign, exponent and fraction move to their places, and a product corrects the exponent's
    bias, which is right for subnormal numbers too.
    """
    wide = bits.to(tl.int16)
    moved = wide << 4 & ~0x780F if HALF.is_bf16() else wide << 7 & ~0x407F
    return moved.to(HALF, bitcast=True) * tl.full([], 2.0**120 if HALF.is_bf16() else 2.0**8, HALF)
