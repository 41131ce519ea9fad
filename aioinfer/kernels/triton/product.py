"""The one kernel that multiplies by 4-bit, 8-bit and dense weights, routed to experts or not.

The kernel computes `weight @ x.T`. Tensor cores take their left operand from registers, where the
weights are dequantized, and allow a narrow right operand, which suits a step of few tokens. Sizes
are run-time values, so that a model's projections share their compiled variants.
"""

import triton
import triton.language as tl

from aioinfer.kernels.triton.decoding import decode_float8, load_4bit
from aioinfer.kernels.triton.routing import find_job

_BAND = tl.constexpr(8)  # jobs that sweep the outputs together, so that L2 keeps their inputs


@triton.jit(do_not_specialize=["rows", "tokens", "repeats", "steps", "x_scales_stride"])
def multiply_tiles(
    x, x_scales, x_row_scales, weights, scales, zeros, row_scales, bias, y, parts, members, counts,
    rows, tokens, repeats, steps, outputs, inputs, x_scales_stride,
    EXPERTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program takes `ROWS` rows of y, a tile of `OUTPUTS`, and its split of the steps.

    A step is `DEPTH` inputs. `repeats` rows of y read one row of x. The weight is given as its
    `Operands`. An x in FP8 has `x_row_scales`, or else `x_scales` [steps, rows], with a scale for
    each step's inputs.
    """
    program, tiles = tl.program_id(0), tl.cdiv(outputs, OUTPUTS)
    jobs = tl.num_programs(0) // tiles
    job, tile = tl.swizzle2d(program // tiles, program % tiles, jobs, tiles, _BAND)
    if EXPERTS:
        expert, row, real = find_job(members, counts, job, tokens, EXPERTS, ROWS)
        if expert == EXPERTS:
            return
        expert, source = expert.to(tl.int64), row // repeats
    else:
        row = job * ROWS + tl.arange(0, ROWS)
        expert, source, real = 0, row, row < rows
    x += source[None, :].to(tl.int64) * inputs
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(output, outputs - 1)
    split, splits = tl.program_id(1), tl.num_programs(1)
    first = split * tl.cdiv(steps, splits)
    last = tl.minimum(first + tl.cdiv(steps, splits), steps)

    if KIND == "float":
        weight_row = expert * outputs + read
        if x_scales is not None:
            x_scales += source
        acc = _float_steps(
            x, x_scales, x_scales_stride, real, weights, scales, weight_row, inputs, first, last,
            GROUP, DEPTH,
        )  # fmt: skip
    else:
        acc = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for step in range(first, last):
            decoded = load_4bit(
                weights, scales, zeros, expert, read[:, None], step, outputs, inputs,
                x.dtype.element_ty, KIND, GROUP, SPAN, DEPTH,
            )  # fmt: skip
            at = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            values = tl.load(x + at, (at < inputs) & real[None, :], other=0.0)
            acc = tl.dot(decoded, values, acc, input_precision="ieee")
    if row_scales is not None:
        acc *= tl.load(row_scales + expert * outputs + read)[:, None]
    if x_row_scales is not None:
        acc *= tl.load(x_row_scales + source, real, other=0.0)[None, :]
    if bias is not None:
        once = (output < outputs) & (split == 0)
        acc += tl.load(bias + expert * outputs + output, once, other=0.0).to(tl.float32)[:, None]

    live = (output < outputs)[:, None] & real[None, :]
    if splits > 1:
        tl.store(parts + (split * rows + row[None, :]) * outputs + output[:, None], acc, live)
    else:
        tl.store(y + row[None, :].to(tl.int64) * outputs + output[:, None], acc, live)


@triton.jit
def _float_steps(
    x, x_scales, x_scales_stride, real, weights, scales, weight_row, inputs, first, last,
    GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The loop for dense and FP8 weights. Scales multiply sums, which are fewer than weights."""
    TYPE: tl.constexpr = x.dtype.element_ty
    weights += weight_row[:, None].to(tl.int64) * inputs
    acc = tl.zeros([weight_row.shape[0], real.shape[0]], tl.float32)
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
        if GROUP or x_scales is not None:
            sums = tl.dot(tile.to(TYPE), values, input_precision="ieee")
            if x_scales is not None:
                # Given fewer values than threads, Triton has each thread load all 16 that it needs.
                twice = x_scales[:, None] + step * x_scales_stride + tl.zeros([1, 2], tl.int32)
                x_scale, _ = tl.split(tl.load(twice, real[:, None], other=0.0))
                sums *= x_scale[None, :]
            if GROUP:
                sums *= tl.load(scales + weight_row * (inputs // GROUP) + step // EACH)[:, None]
            acc += sums
        else:
            acc = tl.dot(tile.to(TYPE), values, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["first", "last"])
def dequantize_tiles(
    words, scales, zeros, row_scales, dense, first, last, outputs, inputs,
    KIND: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Dequantize the rows of a 4-bit weight from `first` up to `last`, for cuBLAS to multiply."""
    step, row = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(first + row, last - 1)
    tile = load_4bit(
        words, scales, zeros, 0, read[:, None], step, outputs, inputs,
        dense.dtype.element_ty, KIND, GROUP, SPAN, DEPTH,
    )  # fmt: skip
    if row_scales is not None:
        tile *= tl.load(row_scales + read)[:, None]
    at = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    live = (first + row < last)[:, None] & (at < inputs)
    tl.store(dense + row[:, None] * inputs + at, tile, live)
