"""Quantized products of many tokens, through torch to cuBLAS or CUTLASS.

Such a step is compute-bound, and those libraries are tuned for it on each card. The conditions
below are those of `_scaled_mm` in torch's aten/src/ATen/native/cuda/ScaledBlas.cpp.
"""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.quantized import SCRATCH_BYTES, Float4, Float8, Int4, Quantized
from aioinfer.kernels.triton import nvfp4
from aioinfer.kernels.triton.activations import (
    FLOAT8_GROUP,
    round_groups_to_float8,
    round_to_float8,
)
from aioinfer.kernels.triton.decoding import operands_of
from aioinfer.kernels.triton.launch import blocks_of, launch
from aioinfer.kernels.triton.product import dequantize_tiles
from aioinfer.kernels.triton.tiling import Gpu, gpu_of

_FLOAT8_ROWS = 256  # about where an H100 takes as long to multiply weights as to read them
_DEQUANTIZED_ROWS = 512  # enough to pay for writing the dense weight
_OUTPUTS, _DEPTH = 32, 256  # the size of a tile that is dequantized
_ALIGNED = 256  # a chunk's outputs are a multiple of this, to fill cuBLAS's tiles
_CUDA = torch.version.cuda
_HAS_BLOCK_SCALES = _CUDA is None or tuple(map(int, _CUDA.split("."))) >= (12, 9)


def suits(x: Tensor, weight: Quantized, gpu: Gpu) -> bool:
    """Whether this product should go to cuBLAS, and is one that cuBLAS supports."""
    if x.dtype == torch.float32:
        return False
    if not isinstance(weight, Float8):
        return len(x) >= _DEQUANTIZED_ROWS
    outputs, inputs = weight.values.shape
    groups = weight.scales.shape[1]
    if len(x) < _FLOAT8_ROWS or outputs % 16 or inputs % 16:
        return False
    if groups == 1:  # asked for float16, torch 2.11's CUTLASS kernel still writes bfloat16
        return gpu.capability >= 89 and x.dtype == torch.bfloat16
    return gpu.capability == 90 and inputs == groups * FLOAT8_GROUP and _HAS_BLOCK_SCALES


def multiply(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """`x` is contiguous, and in the order of the weight's columns."""
    if isinstance(weight, Float4) and _has_4bit_product(weight, gpu_of(x.device)):
        y = _multiply_nvfp4(x, weight)
    elif not isinstance(weight, Float8):
        y = _multiply_dequantized(x, weight)
    elif weight.scales.shape[1] == 1:
        values, scales = round_to_float8(x)
        return torch._scaled_mm(
            values, weight.values.T, scales[:, None], weight.scales.T, bias,
            out_dtype=x.dtype, use_fast_accum=True,
        )  # fmt: skip
    # Scales are for 1 x 128 blocks, since a rank's shard may start inside a 128 x 128 block.
    else:
        values, scales = round_groups_to_float8(x)
        by_group = weight.scales.T.contiguous()
        y = torch._scaled_mm(values, weight.values.T, scales, by_group, out_dtype=x.dtype)[: len(x)]
    return y if bias is None else y.add_(bias)


def _has_4bit_product(weight: Float4, gpu: Gpu) -> bool:
    """4-bit activations are coarse, so they are used only if the checkpoint is calibrated."""
    is_calibrated = weight.input_scale is not None and weight.group == nvfp4.GROUP
    is_aligned = len(weight) % 16 == 0 and weight.columns % nvfp4.TILE_INPUTS == 0
    return gpu.capability >= 100 and is_calibrated and is_aligned and weight.nbytes <= SCRATCH_BYTES


def _multiply_nvfp4(x: Tensor, weight: Float4) -> Tensor:
    """`F.scaled_mm`, unlike `torch._scaled_mm`, passes both global scales to cuBLAS as alpha."""
    assert weight.input_scale is not None
    inputs, weights = nvfp4.round_to_nvfp4(x, weight.input_scale), nvfp4.repack(weight)
    recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    swizzle = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    return F.scaled_mm(
        inputs.codes, weights.codes.T, inputs.scales, recipe, weights.scales, recipe,
        swizzle, swizzle, output_dtype=x.dtype,
    )  # fmt: skip


def _multiply_dequantized(x: Tensor, weight: Int4 | Float4) -> Tensor:
    """Dequantize the weight in equal chunks of outputs that fit the scratch, and multiply each."""
    words, scales, zeros, row_scales, group, kind = operands_of(weight)
    outputs, inputs = len(words), x.shape[1]
    max_chunk = max(1, SCRATCH_BYTES // (inputs * x.itemsize * _ALIGNED)) * _ALIGNED
    chunk = blocks_of(outputs, blocks_of(outputs, max_chunk) * _ALIGNED) * _ALIGNED
    y = x.new_empty((len(x), outputs))
    dense = x.new_empty((min(chunk, outputs), inputs))
    for first in range(0, outputs, chunk):
        last = min(first + chunk, outputs)
        launch(
            dequantize_tiles, (blocks_of(inputs, _DEPTH), blocks_of(last - first, _OUTPUTS)),
            words, scales, zeros, row_scales, dense, first, last, outputs, inputs,
            KIND=kind, GROUP=group, SPAN=gcd(group, _DEPTH), OUTPUTS=_OUTPUTS, DEPTH=_DEPTH,
        )  # fmt: skip
        torch.mm(x, dense[: last - first].T, out=y[:, first:last])
    return y
