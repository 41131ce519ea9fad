"""Qwen4's gated residual. In a small step it is two launches around one matrix product."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two

MAX_FUSED_TOKENS = 64
"""Up to this many tokens, the kernel that mixes the streams also computes their gates' logits."""

_TOKENS = 16
_COLUMNS = 16  # few, so that every SM reads a part of the weight
_TILE = 1024  # values: 16 bytes for each thread of four warps


def inject_and_norm(
    streams: Tensor, injection: Injection | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    streams = streams.contiguous()
    tokens, count, size = streams.shape
    normed = torch.empty_like(streams)
    total = streams
    output = logits = None
    if injection is not None:
        total = torch.empty_like(streams)
        output = injection.output.contiguous()
        logits = injection.logits
    columns = power_of_two(size)
    launch(
        _inject_and_norm, (tokens, count),
        streams, output, logits, weight, normed, total, 0 if logits is None else logits.stride(0),
        eps, STREAMS=count, SIZE=size, COLUMNS=columns, num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip
    return normed, total


@triton.jit(do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["logits"])
def _inject_and_norm(
    streams, output, logits, weight, normed, total, logits_stride, eps,
    STREAMS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    column = tl.arange(0, COLUMNS)
    live = column < SIZE
    at = (token * STREAMS + stream) * SIZE + column
    scale = tl.load(weight + stream * SIZE + column, live, other=0.0)
    values = tl.load(streams + at, live, other=0.0)
    if output is not None:
        logit = tl.load(logits + token * logits_stride + stream).to(tl.float32)
        added = tl.load(output + token * SIZE + column, live, other=0.0).to(tl.float32)
        values = (values + 2.0 * _sigmoid(logit / STREAMS) * added).to(values.dtype)
        tl.store(total + at, values, live)
    hidden = values.to(tl.float32)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden, 0) / SIZE + eps)
    tl.store(normed + at, hidden * scale, live)


def mix_streams(normed: Tensor, low_rank: Tensor, weight: Tensor) -> Tensor:
    tokens, count, size = normed.shape
    mixed = normed.new_empty((tokens, size))
    if tokens > MAX_FUSED_TOKENS:
        logits = F.linear(F.silu(low_rank / count), weight)
        launch(
            _gate_and_average, (tokens, blocks_of(size, _TILE)), normed, logits, mixed,
            STREAMS=count, SIZE=size, TILE=_TILE,
        )  # fmt: skip
        return mixed
    launch(
        _project_gate_and_average, (blocks_of(size, _COLUMNS), blocks_of(tokens, _TOKENS)),
        normed, low_rank, weight, mixed, tokens,
        STRIDE=low_rank.stride(0), RANK=low_rank.shape[1], SIZE=size,
        STREAMS=count, PADDED=power_of_two(count), TOKENS=_TOKENS, COLUMNS=_COLUMNS,
        DEPTH=16 if normed.dtype == torch.float32 else 64, num_stages=6,
    )  # fmt: skip
    return mixed


@triton.jit
def _gate_and_average(
    normed, logits, mixed, STREAMS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * SIZE + column
        gates = _sigmoid(tl.load(logits + at, column < SIZE, other=0.0).to(tl.float32))
        total += gates * tl.load(normed + at, column < SIZE, other=0.0)
    tl.store(mixed + token * SIZE + column, total / STREAMS, column < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _project_gate_and_average(
    normed, low_rank, weight, mixed, tokens,
    STRIDE: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr,
    STREAMS: tl.constexpr, PADDED: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program takes the same few columns of every stream, as one tile of the weight's rows."""
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real = token < tokens
    first = tl.program_id(0) * COLUMNS
    line = tl.arange(0, PADDED * COLUMNS)[None, :]
    row = line // COLUMNS * SIZE + first + line % COLUMNS
    exists = (line // COLUMNS < STREAMS) & (first + line % COLUMNS < SIZE)
    values = tl.load(normed + token * (STREAMS * SIZE) + row, real & exists, other=0.0)

    logits = tl.zeros([TOKENS, PADDED * COLUMNS], tl.float32)
    for start in range(0, RANK, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x = tl.load(low_rank + token * STRIDE + inner, real & (inner < RANK), other=0.0)
        w = tl.load(weight + row * RANK + inner[:, None], exists & (inner[:, None] < RANK), 0.0)
        x = x.to(tl.float32) / STREAMS
        logits = tl.dot((x * _sigmoid(x)).to(w.dtype), w, logits, input_precision="ieee")

    total = tl.sum(tl.reshape(_sigmoid(logits) * values, [TOKENS, PADDED, COLUMNS]), 1)
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(mixed + token * SIZE + column, total / STREAMS, real & (column < SIZE))


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))
