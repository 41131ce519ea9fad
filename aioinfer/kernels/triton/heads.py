"""A matmul with one matrix per head, which MLA's absorbed form runs before and after attention.

Unlike `torch.bmm`, the kernel can skip tokens by a mask on the device, and append a query's rotary
part.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two


def multiply_heads(x: Tensor, weight: Tensor, wanted: Tensor | None) -> Tensor:
    """From [tokens, heads, inputs + rest] to [tokens, heads, outputs + rest], copying the rest.

    `weight` is [heads, outputs, inputs], at any strides. If `wanted` has an int32 for each token,
    the results of the tokens with 0 are undefined.
    """
    tokens, heads, size = x.shape
    _, outputs, inputs = weight.shape
    rest = size - inputs
    y = x.new_empty((tokens, heads, outputs + rest))
    rows, tile, depth = (16, 64, 32) if x.dtype == torch.float32 else (64, 64, 64)
    launch(
        _multiply_heads, (blocks_of(tokens, rows) * heads * blocks_of(outputs, tile),),
        x, weight, y, wanted, tokens, *weight.stride(),
        HEADS=heads, INPUTS=inputs, OUTPUTS=outputs, REST=rest, RESTS=power_of_two(max(rest, 1)),
        ROWS=rows, TILE=tile, DEPTH=depth, num_warps=4, num_stages=4,
        maxnreg=168,  # otherwise ptxas spills a few registers to fit more programs
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    x, weight, y, wanted, tokens, head_stride, output_stride, input_stride,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    REST: tl.constexpr, RESTS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    tile, head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % HEADS
    token = tl.program_id(0) // (TILES * HEADS) * ROWS + tl.arange(0, ROWS)[:, None]
    row, live = token.to(tl.int64) * HEADS + head, token < tokens
    if wanted is not None:
        is_wanted = tl.load(wanted + token, live, other=0)
        if tl.max(is_wanted) == 0:
            return
        live = is_wanted != 0
    x += row * (INPUTS + REST)
    y += row * (OUTPUTS + REST)
    output = tile * TILE + tl.arange(0, TILE)[None, :]
    weight += head * head_stride + output * output_stride

    total = tl.zeros([ROWS, TILE], tl.float32)
    for base in range(0, INPUTS, DEPTH):
        offs = base + tl.arange(0, DEPTH)
        values = tl.load(x + offs[None, :], live & (offs[None, :] < INPUTS), other=0.0)
        exists = (offs[:, None] < INPUTS) & (output < OUTPUTS)
        weights = tl.load(weight + offs[:, None] * input_stride, exists, other=0.0)
        total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(y + output, total, live & (output < OUTPUTS))
    if REST > 0:
        dim = tl.arange(0, RESTS)[None, :]
        copied = live & (dim < REST) & (tile == 0)
        tl.store(y + OUTPUTS + dim, tl.load(x + INPUTS + dim, copied), copied)
