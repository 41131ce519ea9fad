"""The operations that treat each token by itself. Each reads and writes its tensors once."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.finite import is_finite
from aioinfer.kernels.triton.float8 import as_stored, narrow
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.specs.mlp import Activation

_TILE = 1024  # values: 16 bytes for each thread of four warps
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tokens, size = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    columns = power_of_two(size)
    rows = max(1, _TILE // columns)
    launch(
        _add_rms_norm, (blocks_of(tokens, rows),),
        x, x if residual is None else residual.contiguous(), weight, normed, total, tokens, eps,
        ADD=residual is not None, SIZE=size, ROWS=rows, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip
    return normed, total


@triton.jit(do_not_specialize=["tokens"])
def _add_rms_norm(
    x, residual, weight, normed, total, tokens, eps,
    ADD: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (column < SIZE)
    at = token * SIZE + column
    scale = tl.load(weight + column, column < SIZE, other=0.0)
    values = tl.load(x + at, live, other=0.0)
    if ADD:
        values += tl.load(residual + at, live, other=0.0)
        tl.store(total + at, values, live)
    hidden = values.to(tl.float32)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden, 1)[:, None] / SIZE + eps)
    tl.store(normed + at, hidden * scale.to(tl.float32), live)


def rope_and_cache(
    qkv: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    qk_norm: Tensor | None,
    eps: float,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[2]
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((tokens, heads, head_dim))
    columns = power_of_two(head_dim // 2)
    rows = _TILE // columns
    stored, mantissa = as_stored(cache)
    launch(
        _rope_and_cache, (blocks_of(tokens * all_heads, rows),),
        qkv.contiguous(), batch.positions, batch.slot_mapping, cos_sin_cache, qk_norm,
        queries, stored, tokens, eps,
        HEADS=heads, KV_HEADS=kv_heads, HALF=head_dim // 2,
        PAIRS=head_dim // 2 if cos_sin_cache is None else cos_sin_cache.shape[2],
        ROWS=rows, COLUMNS=columns, FLOAT8=mantissa,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["tokens"])
def _rope_and_cache(
    qkv, positions, slots, cos_sin_cache, qk_norm, queries, cache, tokens, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FLOAT8: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token: a query, a key or a value. A column is two values."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (column < HALF)
    is_qk = head < HEADS + KV_HEADS
    slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)

    # The values that are not rotated are paired up too, in the columns from PAIRS on.
    one, other = column, column + HALF
    if PAIRS < HALF:
        one = column + tl.where(column < PAIRS, 0, PAIRS)
        other = column + tl.where(column < PAIRS, PAIRS, HALF)

    source = qkv + row.to(tl.int64) * (2 * HALF)
    first = tl.load(source + one, live, other=0.0).to(tl.float32)
    second = tl.load(source + other, live, other=0.0).to(tl.float32)
    if qk_norm is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        scale = tl.where(is_qk, tl.rsqrt(squares / (2 * HALF) + eps), 1.0)
        weight = qk_norm + tl.where(head < HEADS, 0, 2 * HALF)
        first *= scale * tl.load(weight + one, live & is_qk, other=1.0).to(tl.float32)
        second *= scale * tl.load(weight + other, live & is_qk, other=1.0).to(tl.float32)

    if cos_sin_cache is not None:
        position = tl.load(positions + token, token < tokens, other=0).to(tl.int64)
        rotation = cos_sin_cache + position * (2 * PAIRS) + column
        rotates = live & is_qk & (column < PAIRS)
        cos = tl.load(rotation, rotates, other=1.0)
        sin = tl.load(rotation + PAIRS, rotates, other=0.0)
        first, second = (
            tl.where(rotates, first * cos - second * sin, first),
            tl.where(rotates, second * cos + first * sin, second),
        )

    query = queries + (token.to(tl.int64) * HEADS + head) * (2 * HALF)
    tl.store(query + one, first, live & (head < HEADS))
    tl.store(query + other, second, live & (head < HEADS))
    entry = cache + (slot * (2 * KV_HEADS) + head - HEADS) * (2 * HALF)
    cached = live & (head >= HEADS) & (slot >= 0)
    value, is_key = source + KV_HEADS * (2 * HALF), cached & is_qk
    first = _as_cached(first, tl.load(value + one, is_key, other=0.0), is_qk, FLOAT8)
    second = _as_cached(second, tl.load(value + other, is_key, other=0.0), is_qk, FLOAT8)
    if FLOAT8 is not None:
        first, second = narrow(first, FLOAT8), narrow(second, FLOAT8)
    tl.store(entry + one, first, cached)
    tl.store(entry + other, second, cached)


@triton.jit
def _as_cached(x, value, is_key, FLOAT8: tl.constexpr):
    """What to cache: NaN for a key if it or its `value` is not finite, and 0 for such a value."""
    value = value.to(tl.float32)
    # In an 8-bit cache, infinity becomes the largest value.
    is_valid = is_finite(x) & is_finite(value) if FLOAT8 is None else (x == x) & (value == value)
    return tl.where(is_valid, x, tl.where(is_key, float("nan"), 0.0))


def activate(x: Tensor, activation: Activation) -> Tensor:
    tokens = x.shape[0]
    size = x.shape[1] // (2 if activation.gated else 1)
    y = x.new_empty((tokens, size))
    launch(
        _activate, (blocks_of(tokens * size, _TILE),), x.contiguous(), y, tokens,
        float(activation.alpha), float(activation.limit),
        KIND=activation.kind, SIZE=size, TILE=_TILE,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x, y, tokens, alpha, limit, KIND: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    token = at // SIZE
    live = token < tokens
    tl.store(y + at, load_activated(x, token, at, live, alpha, limit, KIND, SIZE), live)


@triton.jit
def load_activated(x, token, at, live, alpha, limit, KIND: tl.constexpr, size):
    """Compute the activation, in float32, at the offsets `at` of its [tokens, size] result."""
    if KIND == "relu2":
        up = tl.maximum(tl.load(x + at, live, other=0.0).to(tl.float32), 0.0)
        activated = up * up
    else:
        gate = tl.load(x + token * size + at, live, other=0.0).to(tl.float32)
        up = tl.load(x + token * size + at + size, live, other=0.0).to(tl.float32)
        if KIND == "clamped_silu" or KIND == "swiglu_oai":
            # A NaN must stay one, and tl.minimum would drop it.
            gate = tl.where(gate > limit, limit, gate)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is the sigmoid of 2x
            logit = gate * _GELU_SLOPE * (1.0 + 0.044715 * gate * gate)
        elif KIND == "swiglu_oai":
            up += 1.0
            logit = alpha * gate
        else:
            logit = gate
        activated = gate / (1.0 + tl.exp(-logit)) * up
    return activated
