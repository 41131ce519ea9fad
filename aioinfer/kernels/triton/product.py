"""The one kernel that multiplies by 4-bit, 8-bit and dense weights, routed to experts or not.

It computes `weight @ x.T`. Tensor cores take their left side from registers, where the weights are
decoded, and allow a narrow right side, which is all that a few tokens fill. Sizes are run-time
values, so that a model's projections share their compiled variants.
"""

import triton
import triton.language as tl

from aioinfer.kernels.triton.decoding import decode_float8, decode_int4
from aioinfer.kernels.triton.routing import find_job


@triton.jit(do_not_specialize=["rows", "tokens", "repeats", "steps"])
def multiply_tiles(
    x, x_scales, weights, scales, zeros, bias, y, parts, members, counts,
    rows, tokens, repeats, steps, outputs, inputs,
    EXPERTS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program takes `ROWS` rows of y, `OUTPUTS` outputs, and its share of the steps.

    `repeats` rows of y read one row of x. `GROUP` is 0 if a row of weights has one scale.
    """
    if EXPERTS:
        expert, row, real = find_job(members, counts, tl.program_id(0), tokens, EXPERTS, ROWS)
        if expert == EXPERTS:
            return
        expert, source = expert.to(tl.int64), row // repeats
    else:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        expert, source, real = 0, row, row < rows
    x += source[None, :].to(tl.int64) * inputs
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first = split * tl.cdiv(steps, splits)
    last = tl.minimum(first + tl.cdiv(steps, splits), steps)

    if zeros is not None:
        total = _int4_steps(
            x, real, weights, scales, zeros, expert, output, outputs, inputs, first, last,
            GROUP, SPAN, DEPTH,
        )  # fmt: skip
    else:
        total = _float_steps(
            x, real, weights, scales, expert, output, outputs, inputs, first, last, GROUP, DEPTH
        )
    if x_scales is not None:
        total *= tl.load(x_scales + source, real, other=0.0)[None, :]
    if bias is not None:
        once = (output < outputs) & (split == 0)
        total += tl.load(bias + expert * outputs + output, once, other=0.0).to(tl.float32)[:, None]

    live = (output < outputs)[:, None] & real[None, :]
    if splits > 1:
        tl.store(parts + (split * rows + row[None, :]) * outputs + output[:, None], total, live)
    else:
        tl.store(y + row[None, :].to(tl.int64) * outputs + output[:, None], total, live)


@triton.jit
def _float_steps(
    x, real, weights, scales, expert, output, outputs, inputs, first, last,
    GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Scales multiply sums, which are far fewer than weights."""
    TYPE: tl.constexpr = x.dtype.element_ty
    line = expert * outputs + tl.minimum(output, outputs - 1)
    weights += line[:, None].to(tl.int64) * inputs
    total = tl.zeros([output.shape[0], real.shape[0]], tl.float32)
    for step in range(first, last):
        if GROUP:
            EACH: tl.constexpr = (GROUP + DEPTH - 1) // DEPTH
            within = step % EACH * DEPTH + tl.arange(0, DEPTH)
            at, inside = step // EACH * GROUP + within, within < GROUP
        else:
            at = step * DEPTH + tl.arange(0, DEPTH)
            inside = at < inputs
        tile = tl.load(weights + at[None, :], inside[None, :], other=0.0)
        if tile.dtype.is_fp8() and TYPE.is_bf16():
            tile = tile.to(tl.float16).to(tl.float32)  # straight to bfloat16 is far slower
        if tile.dtype == tl.int8:
            tile = decode_float8(tile, tl.bfloat16 if TYPE.is_bf16() else tl.float16)
        values = tl.load(x + at[:, None], inside[:, None] & real[None, :], other=0.0)
        if GROUP:
            scale = tl.load(scales + line * (inputs // GROUP) + step // EACH)
            total += tl.dot(tile.to(TYPE), values, input_precision="ieee") * scale[:, None]
        else:
            total = tl.dot(tile.to(TYPE), values, total, input_precision="ieee")
    if scales is not None and not GROUP:
        total *= tl.load(scales + line)[:, None]
    return total


@triton.jit
def _int4_steps(
    x, real, words, scales, zeros, expert, output, outputs, inputs, first, last,
    GROUP: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`SPAN` divides both `DEPTH` and `GROUP`, so that many columns always share a scale."""
    TYPE: tl.constexpr = x.dtype.element_ty
    groups, width = inputs // GROUP if GROUP else 1, tl.cdiv(inputs, 32) * 4
    output, line = tl.minimum(output, outputs - 1)[:, None], tl.cdiv(outputs, 8) * 8
    words += (expert * outputs + output).to(tl.int64) * width
    spans = SPAN * tl.arange(0, DEPTH // SPAN)[None, :]

    total = tl.zeros([output.shape[0], real.shape[0]], tl.float32)
    for step in range(first, last):
        group = tl.minimum((step * DEPTH + spans) // GROUP, groups - 1) if GROUP else 0
        start = (expert * groups + group) * line
        zero = tl.load(zeros + start // 8 + output // 8) >> output % 8 * 4 & 15
        scale = _read_scales(scales + start, output).to(TYPE)
        word = step * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :]
        tile = tl.load(words + word, word < width, other=0)
        tile = decode_int4(tile, zero, scale, tl.bfloat16 if TYPE.is_bf16() else tl.float16)
        at = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        values = tl.load(x + at, (at < inputs) & real[None, :], other=0.0)
        total = tl.dot(tile, values, total, input_precision="ieee")
    return total


@triton.jit
def _read_scales(scales, output):
    """In words, since Triton loads nothing narrower ahead of its use."""
    TYPE: tl.constexpr = scales.dtype.element_ty
    if TYPE.is_fp32():
        found = tl.load(scales + output)
    else:
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + output // 2)
        found = (both >> output % 2 * 16).to(tl.int16).to(TYPE, bitcast=True)
    return found
