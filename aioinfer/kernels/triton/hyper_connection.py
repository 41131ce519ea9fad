"""Hyper-connections in two launches, each of which reads the streams once.

The first launch adds the last block's output to the streams, and projects them. A small step splits
the hidden size among many programs, so that the whole card reads the projection's weight. The
second launch takes one token in each program, and sums the partial projections, turns them into
gates, and makes the next block's normalised input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights, Streams
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.tiling import gpu_of, padded

_COLUMNS = 32
_MAX_SPLITS = 128
_PROGRAMS = 4  # programs of the first launch for each SM


def hyper_connect(
    x: Tensor, residual: Streams | None, weights: HyperConnectionWeights, spec: HyperConnectionSpec
) -> tuple[Tensor, Streams]:
    x = x.contiguous()
    tokens = len(x)
    size = x.shape[-1]
    count = spec.streams
    values = x if residual is None else torch.empty_like(residual.values)
    update = (None, None, None) if residual is None else (x, *residual)

    # With fewer than 16 tokens for each warp, the warps would repeat the update, and spill.
    tile_tokens = 16 if x.dtype == torch.float32 else 64
    token_tiles = blocks_of(tokens, tile_tokens)
    wanted_splits = blocks_of(_PROGRAMS * gpu_of(x.device).processors, token_tiles)
    splits = min(wanted_splits, count * blocks_of(size, _COLUMNS), _MAX_SPLITS)
    width = padded(spec.gates + 1)  # a token's projections, and then its sum of squares
    partials = x.new_empty((tokens, splits, width), dtype=torch.float32)
    launch(
        _update_and_project, (token_tiles, splits),
        values, *update, weights.projection, partials, tokens,
        SIZE=size, STREAMS=count, WIDTH=width, TOKENS=tile_tokens, COLUMNS=_COLUMNS,
        num_warps=4, num_stages=1,
        maxnreg=255,  # left to itself, ptxas spills a few registers to fit more programs
    )  # fmt: skip

    normed = x.new_empty((tokens, size))
    gates = partials.new_empty((tokens, 1 + count, count))
    launch(
        _gate_and_collapse, (tokens,),
        values, partials, weights.scale, weights.bias, weights.norm, normed, gates,
        splits, spec.eps, spec.norm_eps,
        SIZE=size, COLUMNS=power_of_two(size), STREAMS=count, SQUARE=power_of_two(count),
        WIDTH=width, SPLITS=_MAX_SPLITS, ITERATIONS=spec.sinkhorn_iterations,
        num_warps=8 if size > 2048 else 4,
    )  # fmt: skip
    return normed, Streams(values, gates)


@triton.jit(do_not_specialize=["tokens"])
def _update_and_project(
    values, output, earlier, gates, projection, partials, tokens,
    SIZE: tl.constexpr, STREAMS: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `values` from a block's `output` and the `earlier` streams, or else read `values`."""
    TYPE: tl.constexpr = values.dtype.element_ty
    GATES: tl.constexpr = (2 + STREAMS) * STREAMS
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real = token < tokens
    gate = tl.arange(0, WIDTH)[None, :]
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    projected = tl.zeros([TOKENS, WIDTH], tl.float32)
    squares = tl.zeros([TOKENS], tl.float32)
    # Consecutive pieces are the same columns of each stream, so their terms come from the cache.
    PIECES: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS * STREAMS
    first = split * PIECES // splits
    for piece in tl.range(first, (split + 1) * PIECES // splits, disable_licm=True):
        stream = piece % STREAMS
        column = piece // STREAMS * COLUMNS + tl.arange(0, COLUMNS)
        weights = projection + gate * (STREAMS * SIZE) + stream * SIZE + column[:, None]
        weight = tl.load(weights, (gate < GATES) & (column[:, None] < SIZE), other=0.0)
        live = real & (column[None, :] < SIZE)
        at = token * (STREAMS * SIZE) + column[None, :]
        if output is None:
            x = tl.load(values + at + stream * SIZE, live, other=0.0)
        else:
            factors = gates + token * ((1 + STREAMS) * STREAMS) + stream
            term = tl.load(output + token * SIZE + column[None, :], live, other=0.0)
            total = tl.load(factors, real, other=0.0) * term
            for source in tl.static_range(STREAMS):
                term = tl.load(earlier + at + source * SIZE, live, other=0.0)
                total += tl.load(factors + (1 + source) * STREAMS, real, other=0.0) * term
            x = total.to(TYPE)
            tl.store(values + at + stream * SIZE, x, live)
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
        rounded = weight.to(TYPE)
        projected = tl.dot(x, rounded, projected, input_precision="ieee")
        if x.dtype != tl.float32:  # a second product adds the bits that rounding lost
            projected = tl.dot(x, (weight - rounded).to(TYPE), projected)

    projected = tl.where(gate == GATES, squares[:, None], projected)
    tl.store(partials + (token * splits + split) * WIDTH + gate, projected, real)


@triton.jit(do_not_specialize=["splits"])
def _gate_and_collapse(
    values, partials, scale, bias, norm, normed, gates, splits, eps, norm_eps,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr, STREAMS: tl.constexpr, SQUARE: tl.constexpr,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, ITERATIONS: tl.constexpr,
):  # fmt: skip
    GATES: tl.constexpr = (2 + STREAMS) * STREAMS
    token = tl.program_id(0).to(tl.int64)
    gate = tl.arange(0, WIDTH)
    split = tl.arange(0, SPLITS)[:, None]
    at = (token * splits + split) * WIDTH + gate[None, :]
    sums = tl.sum(tl.load(partials + at, split < splits, other=0.0), 0)
    inverse_rms = tl.rsqrt(_element(sums, GATES) / (STREAMS * SIZE) + norm_eps)
    logits = sums * inverse_rms * tl.load(scale + gate, gate < GATES, other=0.0)
    logits += tl.load(bias + gate, gate < GATES, other=0.0)
    sigmoids = 1.0 / (1.0 + tl.exp(-logits))

    column = tl.arange(0, COLUMNS)
    collapsed = tl.zeros([COLUMNS], tl.float32)
    for stream in tl.static_range(STREAMS):
        x = tl.load(values + (token * STREAMS + stream) * SIZE + column, column < SIZE, other=0.0)
        collapsed += (_element(sigmoids, stream) + eps) * x
    collapsed *= tl.rsqrt(tl.sum(collapsed * collapsed, 0) / SIZE + norm_eps)
    collapsed *= tl.load(norm + column, column < SIZE, other=0.0)
    tl.store(normed + token * SIZE + column, collapsed, column < SIZE)

    gates += token * ((1 + STREAMS) * STREAMS)
    tl.store(gates + gate - STREAMS, 2.0 * sigmoids, (gate >= STREAMS) & (gate < 2 * STREAMS))
    row = tl.arange(0, SQUARE)[:, None]
    stream = tl.arange(0, SQUARE)[None, :]
    live = (row < STREAMS) & (stream < STREAMS)
    entry = row * STREAMS + stream
    is_entry = gate[None, None, :] == 2 * STREAMS + entry[:, :, None]
    comb = tl.sum(tl.where(is_entry, logits[None, None, :], 0.0), 2)
    tl.store(gates + STREAMS + entry, _sinkhorn(comb, live, eps, ITERATIONS), live)


@triton.jit
def _element(vector, index):
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0.0), 0)


@triton.jit
def _sinkhorn(logits, live, eps, ITERATIONS: tl.constexpr):
    """Make a nearly doubly stochastic matrix from the `live` logits."""
    matrix = tl.exp(logits - tl.max(tl.where(live, logits, -1e30), 1)[:, None])
    matrix = tl.where(live, matrix, 0.0)
    matrix = tl.where(live, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    return matrix
