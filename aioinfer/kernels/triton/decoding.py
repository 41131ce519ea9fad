"""Loads a tile of quantized weights, and dequantizes it in registers.

A GPU converts integers to floats far more slowly than it reads them, so these functions only move
bits. Scales are read as whole 32-bit words, since Triton prefetches nothing narrower.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.quantized import Float4, Float8, Int4, Weight


class Operands(NamedTuple):
    """A weight, as the kernels take it."""

    values: Tensor
    scales: Tensor | None = None
    """The scales of groups of inputs."""
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    group: int = 0
    """The number of inputs that share a scale, or 0 if a whole row does."""
    kind: str = "float"
    """Either "float", for dense and FP8 weights, or one of the 4-bit kinds of `Layout`."""


def operands_of(weight: Weight) -> Operands:
    if isinstance(weight, Int4):
        groups = weight.scales.shape[-2]
        group = weight.columns // groups if groups > 1 else 0
        return Operands(weight.words, weight.scales, weight.zeros, group=group, kind="int4")
    if isinstance(weight, Float4):
        kind = "mxfp4" if weight.row_scales is None else "nvfp4"
        return Operands(weight.words, weight.scales, None, weight.row_scales, weight.group, kind)
    if not isinstance(weight, Float8):
        return Operands(weight)
    if (groups := weight.scales.shape[-1]) == 1:
        return Operands(weight.values, row_scales=weight.scales)
    return Operands(weight.values, weight.scales, group=weight.values.shape[-1] // groups)


@triton.jit
def load_4bit(
    words, scales, zeros, expert, output, step, outputs, inputs, TYPE: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Dequantize the rows `output` [rows, 1] at a step's `DEPTH` columns, without row scales.

    `SPAN` divides both `DEPTH` and `GROUP`, so each run of `SPAN` columns shares a scale.
    """
    HALF: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    ROWS: tl.constexpr = output.shape[0]
    SPANS: tl.constexpr = DEPTH // SPAN
    groups, width = inputs // GROUP if GROUP else 1, tl.cdiv(inputs, 32) * 4
    word = step * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :]
    row = words + (expert * outputs + output).to(tl.int64) * width
    pairs = _spread(tl.load(row + word, word < width, other=0))

    if KIND == "int4":
        first = step * DEPTH + SPAN * tl.arange(0, SPANS)[None, :]
        group = tl.minimum(first // GROUP, groups - 1) if GROUP else 0
        start = (expert * groups + group) * (tl.cdiv(outputs, 8) * 8)
        zero = tl.load(zeros + start // 8 + output // 8) >> output % 8 * 4 & 15
        scale = _load_floats(scales + start, output)
        # At 128 in bfloat16, and at 1024 in float16, the last four mantissa bits count in ones.
        BASE: tl.constexpr = 0x4300 if HALF.is_bf16() else 0x6400
        codes = (_halves(pairs) & 15 | BASE).to(HALF, bitcast=True)
        codes = tl.reshape(codes, [ROWS, SPANS, SPAN])
        codes -= (zero | BASE).to(tl.int16).to(HALF, bitcast=True)[:, :, None]
    else:
        stored = _load_bytes(scales, expert, output, step * SPANS, outputs, groups, SPANS)
        if KIND == "nvfp4":
            scale = decode_float8(stored.to(tl.int8), HALF)
        elif TYPE.is_bf16():
            scale = (stored << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
        else:
            scale = (stored << 23).to(tl.float32, bitcast=True)
        codes = tl.reshape(_decode_float4(pairs, HALF), [ROWS, SPANS, SPAN])
    return tl.reshape(codes.to(TYPE) * scale.to(TYPE)[:, :, None], [ROWS, DEPTH])


@triton.jit
def _spread(words):
    """Repeat each word four times, shifted so that its halves end in adjacent columns' codes."""
    # Joins, unlike a broadcast shift, let Triton keep each word in the thread that multiplies it.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    return tl.permute(tl.reshape(pairs, [words.shape[0], words.shape[1] // 4, 4, 4]), 0, 1, 3, 2)


@triton.jit
def _halves(pairs):
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _decode_float4(pairs, HALF: tl.constexpr):
    """Decode e2m1 in the way of `decode_float8`, for both halves of a word at once."""
    SHIFT: tl.constexpr = 6 if HALF.is_bf16() else 9
    SIGNS: tl.constexpr = 0x80008000 - 2**32
    moved = pairs << SHIFT & 0x70007 << SHIFT | pairs << 12 & SIGNS
    bias = tl.full([], 2.0**126 if HALF.is_bf16() else 2.0**14, HALF)
    return _halves(moved).to(HALF, bitcast=True) * bias


@triton.jit
def _load_floats(scales, output):
    TYPE: tl.constexpr = scales.dtype.element_ty
    if TYPE.is_fp32():
        found = tl.load(scales + output)
    else:
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + output // 2)
        found = (both >> output % 2 * 16).to(tl.int16).to(TYPE, bitcast=True)
    return found


@triton.jit
def _load_bytes(scales, expert, output, first, outputs, groups, COUNT: tl.constexpr):
    """Load the scale bytes of `COUNT` groups, from `first` on, as int32 [rows, COUNT]."""
    scale_rows = tl.cdiv(groups, 4)
    row = tl.minimum(first // 4 + tl.arange(0, (COUNT + 3) // 4)[None, :], scale_rows - 1)
    found = tl.load(scales + (expert * scale_rows + row) * outputs + output)
    if COUNT >= 4:
        found = tl.join(tl.join(found, found >> 16), tl.join(found >> 8, found >> 24))
    else:
        found >>= first % 4 * 8
        if COUNT == 2:
            found = tl.join(found, found >> 8)
    return tl.reshape(found & 255, [output.shape[0], COUNT])


@triton.jit
def decode_float8(bits, HALF: tl.constexpr):
    """Decode e4m3 from int8, since Triton has no e4m3 type before sm_89.

    The sign, exponent and fraction move to their places, and a product corrects the exponent's
    bias, which is right for subnormal numbers too.
    """
    wide = bits.to(tl.int16)
    moved = wide << 4 & ~0x780F if HALF.is_bf16() else wide << 7 & ~0x407F
    return moved.to(HALF, bitcast=True) * tl.full([], 2.0**120 if HALF.is_bf16() else 2.0**8, HALF)
