"""The scans of Mamba-2, Gated DeltaNet and KDA, and the gated norm after them.

Short sequences go token by token, with their state in registers. Long ones take two launches. The
first works out, for all chunks at once, whatever does not depend on the state. The second carries
the state through a sequence's chunks, each of which is then a few matrix products:

    updates = solve @ (values - key_reads * keys @ S.T)     (under the delta rule; else the values)
    outputs = query_reads * queries @ S.T + mix @ updates
    S       = decay * S + (writes * updates).T @ keys

Norms, gains and decays are folded into those matrices and vectors, so queries and keys reach the
tensor cores as they are stored, with no further rounding. Each program holds only a few rows of one
head's state, so that a single sequence fills the GPU.

KDA's decays do not fit into those vectors. KDA's first launch writes decayed copies of the queries
and keys instead, as `channel_decay.py` explains.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels import Scan
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.recurrence import L2_EPS, SHORT, ScanInputs
from aioinfer.kernels.triton.channel_decay import (
    DECAY_ROW_TOKENS,
    channel_log_decay,
    decayed_products,
)
from aioinfer.kernels.triton.finite import is_finite, nan_unless_finite, zero_unless_finite
from aioinfer.kernels.triton.launch import blocks_of, launch, power_of_two
from aioinfer.kernels.triton.sequence_jobs import Jobs, count_jobs, list_jobs, read_job
from aioinfer.kernels.triton.tiling import Gpu, gpu_of

_SHORT_ROWS = 8  # state rows for one warp, whose sums need no shared memory and no barrier
_SHORT_PROGRAMS = 16_384  # a few waves, of which nearly all are idle in a step of prefills
_NORM_TILE = 1024
_L2_EPS = tl.constexpr(L2_EPS)
# These arguments are read one value at a time, so their alignment need not compile another variant.
_GATES = ["dt", "dt_bias", "A", "D", "beta"]
_GATE_STRIDES = ["dt_stride", "beta_stride"]


def plan_scan(batch: Batch, batch_invariant: bool = False) -> Scan:
    """A chunk rounds unlike a decode, so a batch-invariant scan always goes token by token."""
    max_short = len(batch.tokens) if batch_invariant else SHORT
    short = list_jobs(batch, longest=max_short)
    long = list_jobs(batch, shortest=max_short + 1)

    @cache
    def chunks_of(size: int) -> Jobs:
        return list_jobs(batch, shortest=SHORT + 1, size=size)

    def scan(inputs: ScanInputs, state: Tensor) -> Tensor:
        queries, keys, values, dt, dt_bias, A, D, beta, min_log_decay = inputs
        tokens, heads, value_dim = values.shape
        _, key_heads, key_dim = keys.shape
        output = values.new_empty(values.shape)
        is_kda = min_log_decay is not None
        gates = (
            *((None, None) if is_kda else (dt, dt_bias)), A, D, beta,
            dt.stride(0), 0 if beta is None else beta.stride(0),
            *((dt.contiguous(), dt_bias) if is_kda else (None, None)), min_log_decay,
        )  # fmt: skip
        carried = values, state, output, batch.slot_mapping, values.stride(0), state.stride(0)
        keyed = queries, keys, queries.stride(0), keys.stride(0)
        shape = {
            "HEADS": heads, "SHARING": heads // key_heads,
            "KEY_DIM": key_dim, "DIMS": max(16, power_of_two(key_dim)),
        }  # fmt: skip
        parts = blocks_of(value_dim, _SHORT_ROWS)
        at_once = min(short.capacity, blocks_of(_SHORT_PROGRAMS, parts * heads))
        launch(
            _scan_tokens, (parts, heads, at_once), short.table, *keyed, *gates, *carried, **shape,
            VALUE_DIM=value_dim, ROWS=_SHORT_ROWS, num_warps=1,
        )  # fmt: skip
        if not long.capacity:
            return output

        size, rows, warps, stages = _chunk_tile(gpu_of(values.device), values.dtype, is_kda)
        chunks = chunks_of(size)
        mix = values.new_empty((heads, tokens, size))
        solve = None if beta is None else torch.empty_like(mix)
        factors = values.new_empty((heads, tokens, 4), dtype=torch.float32)
        decayed = decays = None
        if is_kda:
            # A token's query and key as they read a chunk's first state, and its key as it is
            # written to the chunk's last state.
            decayed = keys.new_empty((tokens, 3, heads, key_dim))
            decays = factors.new_empty((tokens // DECAY_ROW_TOKENS.value, heads, key_dim))
        prepared = solve, mix, factors, decayed, decays, tokens
        launch(
            _prepare_chunks, (chunks.capacity, heads),
            chunks.table, *keyed, *gates, *prepared, **shape, CHUNK=size,
            num_warps=8 if is_kda else warps,
        )  # fmt: skip
        if decayed is not None:
            keyed = decayed[:, 0], decayed[:, 1], decayed.stride(0), decayed.stride(0)
        launch(
            _scan_chunks, (blocks_of(value_dim, rows), heads, long.capacity),
            long.table, *keyed, *prepared, *carried, **shape,
            VALUE_DIM=value_dim, ROWS=rows, CHUNK=size, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return output

    return scan


def _chunk_tile(gpu: Gpu, dtype: torch.dtype, is_kda: bool) -> tuple[int, int, int, int]:
    """A chunk's tokens, state rows, warps and stages: the most that fit the registers."""
    if dtype == torch.float32:  # float32 has no tensor cores
        return 16, 16, 8, 1
    size = 64 if gpu.has_async_mma and not is_kda else 32
    return size, 32, 8 if gpu.capability >= 120 else 4, 2


@triton.jit(do_not_specialize=_GATE_STRIDES, do_not_specialize_on_alignment=_GATES)
def _scan_tokens(
    jobs, queries, keys, query_stride, key_stride, dt, dt_bias, A, D, beta, dt_stride, beta_stride,
    channel_dt, channel_bias, min_log_decay,
    values, state, output, slot_mapping, value_stride, slot_stride,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_DIM: tl.constexpr, DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    row, dim = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    in_key, in_value = head // SHARING * KEY_DIM + dim, head * VALUE_DIM + row
    states, live = state + in_value * KEY_DIM + dim, (row < VALUE_DIM) & (dim < KEY_DIM)
    for job in tl.range(tl.program_id(2), count_jobs(jobs), tl.num_programs(2), num_stages=1):
        first, count, _, _, initial = read_job(jobs, job)
        S = tl.load(states + initial * slot_stride, live & (initial >= 0), other=0.0)
        tl.debug_barrier()  # the state slot that was just read may be overwritten below
        for index in tl.range(0, count, num_stages=1):
            token = first + index
            q = tl.load(queries + token * query_stride + in_key, dim < KEY_DIM, other=0.0)
            k = tl.load(keys + token * key_stride + in_key, dim < KEY_DIM, other=0.0)
            v = tl.load(values + token * value_stride + in_value, row < VALUE_DIM, other=0.0)
            q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
            slot = tl.load(slot_mapping + token).to(tl.int64)
            log_decay, gain = _gates(dt, dt_bias, A, beta, dt_stride, beta_stride, token, head)
            if channel_dt is not None:
                log_decay = channel_log_decay(
                    channel_dt + token * (HEADS * KEY_DIM), channel_bias, A, min_log_decay,
                    head, dim, KEY_DIM,
                )  # fmt: skip

            S *= tl.exp(log_decay)
            if beta is None:
                S += gain * v * k
            else:
                q *= _inverse_lengths(q)[:, None] * KEY_DIM**-0.5
                k *= _inverse_lengths(k)[:, None]
                S += gain * (v - tl.sum(S * k, 1)[:, None]) * k
            read = tl.sum(S * q, 1)[:, None]
            if D is not None:
                read += tl.load(D + head) * v
            tl.store(output + token * (HEADS * VALUE_DIM) + in_value, read, row < VALUE_DIM)
            tl.store(states + slot * slot_stride, S, live & (slot >= 0))


@triton.jit
def _gates(dt, dt_bias, A, beta, dt_stride, beta_stride, token, head):
    """Return the logarithm of the head's decay, which KDA lacks, and the factor of the update."""
    log_decay = 0.0
    if dt is not None:
        raw = tl.load(dt + token * dt_stride + head).to(tl.float32) + tl.load(dt_bias + head)
        gain = tl.maximum(raw, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(raw)))  # softplus
        log_decay = gain * tl.load(A + head)
    if beta is not None:
        gain = 1.0 / (1.0 + tl.exp(-tl.load(beta + token * beta_stride + head).to(tl.float32)))
    return log_decay, gain


@triton.jit
def _inverse_lengths(x):
    x32 = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x32 * x32, 1) + _L2_EPS)


@triton.jit(do_not_specialize=["tokens", *_GATE_STRIDES], do_not_specialize_on_alignment=_GATES)
def _prepare_chunks(
    jobs, queries, keys, query_stride, key_stride, dt, dt_bias, A, D, beta, dt_stride, beta_stride,
    channel_dt, channel_bias, min_log_decay, solve, mix, factors, decayed, decays, tokens,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_DIM: tl.constexpr, DIMS: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < count_jobs(jobs):
        first, count, start, _, _ = read_job(jobs, tl.program_id(0))
        head, index, dim = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, DIMS)[None, :]
        # Positions past the end load the last token again, and are masked to have no effect.
        token, real = first + tl.minimum(index, count - 1), index < count
        in_key = head // SHARING * KEY_DIM + dim
        k = tl.load(keys + token[:, None] * key_stride + in_key, dim < KEY_DIM, other=0.0)
        log_decay, gain = _gates(dt, dt_bias, A, beta, dt_stride, beta_stride, token, head)
        log_decay = tl.where(real, log_decay, 0.0)
        since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
        later, earlier = index[:, None], index[None, :]
        between = tl.exp(tl.where(later >= earlier, since_start[:, None] - since_start, -1e30))
        key_scale = gain if beta is None else _inverse_lengths(k)
        between *= key_scale[None, :]

        first_row, square = head.to(tl.int64) * tokens + first, later * CHUNK + earlier
        token_row = first_row + index
        q = tl.load(queries + token[:, None] * query_stride + in_key, dim < KEY_DIM, other=0.0)
        query_scale = tl.full([CHUNK], 1.0, tl.float32)
        if beta is not None:
            query_scale = _inverse_lengths(q) * KEY_DIM**-0.5
        if channel_dt is None:
            mixed = tl.dot(q, tl.trans(k), input_precision="ieee")
        else:
            by_channel = channel_log_decay(
                channel_dt + token[:, None] * (HEADS * KEY_DIM), channel_bias, A, min_log_decay,
                head, dim, KEY_DIM,
            )  # fmt: skip
            by_channel = tl.where(real[:, None], by_channel, 0.0)
            so_far = tl.cumsum(by_channel, 0)
            total = tl.sum(by_channel, 0)[None, :]
            copies = decayed + (token[:, None] * (3 * HEADS) + head) * KEY_DIM + dim
            live = real[:, None] & (dim < KEY_DIM)
            tl.store(copies, q * tl.exp(so_far), live)
            tl.store(copies + HEADS * KEY_DIM, k * tl.exp(so_far), live)
            tl.store(copies + 2 * HEADS * KEY_DIM, k * tl.exp(total - so_far), live)
            chunk = start // DECAY_ROW_TOKENS + (first - start) // CHUNK
            tl.store(decays + (chunk * HEADS + head) * KEY_DIM + dim, tl.exp(total), dim < KEY_DIM)
            mixed, overlaps = decayed_products(q, k, so_far)
        mixed = mixed * between * query_scale[:, None]
        if D is not None:
            mixed += tl.where(later == earlier, tl.load(D + head), 0.0)
        mixed = tl.where(later >= earlier, mixed, 0.0)  # a later key may be NaN
        tl.store(mix + first_row * CHUNK + square, mixed, real[:, None])
        tl.store(factors + 4 * token_row, tl.exp(since_start) * query_scale, real)
        key_reads = tl.exp(since_start) * key_scale + nan_unless_finite(gain)
        tl.store(factors + 4 * token_row + 1, key_reads, real)
        tl.store(factors + 4 * token_row + 2, tl.exp(whole - since_start) * key_scale, real)
        tl.store(factors + 4 * token_row + 3, tl.exp(since_start), real)

        if beta is not None:
            if channel_dt is None:
                overlaps = tl.dot(k, tl.trans(k), input_precision="ieee")
            overlaps *= between * (gain * key_scale)[:, None]
            # No entry exceeds 1, so float16 has the range, and three more bits than bfloat16.
            if k.dtype != tl.float32:
                overlaps = overlaps.to(tl.float16)
            # A NaN or infinity in a key or a gate reaches the later tokens through `factors`.
            solver = _invert(zero_unless_finite(overlaps), CHUNK) * zero_unless_finite(gain)
            tl.store(solve + first_row * CHUNK + square, solver, real[:, None])


@triton.jit
def _invert(lower, SIZE: tl.constexpr):
    """The inverse of the identity plus the part of `lower` below its diagonal.

    Each round joins the inverses P and Q of two neighbouring blocks on the diagonal, by putting
    -Q @ C @ P where `lower` has the block C. Summing the powers of `lower` would take as many
    products, and cancels badly when keys are alike.
    """
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = tl.where(row > column, row ^ column, 0)  # its highest bit is the size of their blocks
    inverse = (tl.where(row == column, 1.0, 0.0) - tl.where(apart == 1, lower, 0.0)).to(lower.dtype)
    block = 2
    while block < SIZE:
        corners = tl.where((apart >= block) & (apart < 2 * block), lower, 0.0).to(lower.dtype)
        partial = tl.dot(inverse, corners, input_precision="ieee").to(lower.dtype)
        inverse -= tl.dot(partial, inverse, input_precision="ieee").to(lower.dtype)
        block *= 2
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def _scan_chunks(
    jobs, queries, keys, query_stride, key_stride, solve, mix, factors, decayed, decays, tokens,
    values, state, output, slot_mapping, value_stride, slot_stride,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_DIM: tl.constexpr, DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    if tl.program_id(2) < count_jobs(jobs):
        first, count, _, _, initial = read_job(jobs, tl.program_id(2))
        head, dim = tl.program_id(1), tl.arange(0, DIMS)
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        in_key, in_value = head // SHARING * KEY_DIM + dim[None, :], head * VALUE_DIM + row
        states = state + in_value * KEY_DIM + dim[:, None]  # transposed
        live = (row < VALUE_DIM) & (dim[:, None] < KEY_DIM)
        S = tl.load(states + initial * slot_stride, live & (initial >= 0), other=0.0)
        tl.debug_barrier()  # the state slot that was just read may be overwritten below

        index, first_row = tl.arange(0, CHUNK)[:, None], head.to(tl.int64) * tokens + first
        for done in range(0, count, CHUNK):
            token, token_row = first + done + index, first_row + done + index
            real = done + index < count
            keyed, valued = real & (dim[None, :] < KEY_DIM), real & (row < VALUE_DIM)
            square = token_row * CHUNK + tl.arange(0, CHUNK)[None, :]
            q = tl.load(queries + token * query_stride + in_key, keyed, other=0.0)
            k = tl.load(keys + token * key_stride + in_key, keyed, other=0.0)
            updates = tl.load(values + token * value_stride + in_value, valued, other=0.0)
            rounded = S.to(k.dtype)
            if solve is not None:
                key_reads = tl.load(factors + 4 * token_row + 1, real, other=0.0)
                errors = updates - key_reads * tl.dot(k, rounded, input_precision="ieee")
                solver = tl.load(solve + square, real, other=0.0)
                errors = errors.to(k.dtype)
                updates = nan_unless_finite(errors).to(tl.float32)
                updates = tl.dot(
                    solver, zero_unless_finite(errors), updates, input_precision="ieee"
                )

            query_reads = tl.load(factors + 4 * token_row, real, other=0.0)
            read = query_reads * tl.dot(q, rounded, input_precision="ieee")
            mixer = tl.load(mix + square, real, other=0.0)
            mixed = updates.to(k.dtype)
            first_nan = tl.min(tl.where(is_finite(mixed), CHUNK, index), 0)
            read = tl.dot(mixer, zero_unless_finite(mixed), read, input_precision="ieee")
            read = tl.where(index < first_nan[None, :], read, float("nan"))
            tl.store(output + token * (HEADS * VALUE_DIM) + in_value, read, valued)

            writes = tl.load(factors + 4 * token_row + 2, real, other=0.0)
            if decays is None:
                S *= tl.load(factors + 4 * (first_row + tl.minimum(done + CHUNK, count) - 1) + 3)
            else:
                chunk = first // DECAY_ROW_TOKENS + done // CHUNK
                decay = decays + (chunk * HEADS + head) * KEY_DIM + dim[:, None]
                S *= tl.load(decay, dim[:, None] < KEY_DIM, other=0.0)
                written = decayed + (token * 3 + 2) * (HEADS * KEY_DIM) + in_key
                k = tl.load(written, keyed, other=0.0)
            S = tl.dot(tl.trans(k), (writes * updates).to(k.dtype), S, input_precision="ieee")

        final = tl.load(slot_mapping + first + count - 1).to(tl.int64)
        tl.store(states + final * slot_stride, S, live & (final >= 0))


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool, sigmoid: bool = False
) -> Tensor:
    groups, size = weight.shape
    normed = x.new_empty(x.shape)
    columns = power_of_two(size)
    rows = max(1, _NORM_TILE // columns)
    launch(
        _gated_rms_norm, (blocks_of(len(x) * groups, rows),),
        x.contiguous(), gate, weight, normed, len(x), eps,
        GATE_STRIDE=gate.stride(0), GATE_FIRST=gate_first, SIGMOID=sigmoid,
        GROUPS=groups, SIZE=size, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return normed


@triton.jit(do_not_specialize=["tokens"])
def _gated_rms_norm(
    x, gate, weight, normed, tokens, eps,
    GATE_STRIDE: tl.constexpr, GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one group of one token."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    token, channel = (row // GROUPS).to(tl.int64), row % GROUPS * SIZE + column[None, :]
    live = (token < tokens) & (column[None, :] < SIZE)
    x32 = tl.load(x + token * (GROUPS * SIZE) + channel, live, other=0.0).to(tl.float32)
    raw = tl.load(gate + token * GATE_STRIDE + channel, live, other=0.0).to(tl.float32)
    activated = (1.0 if SIGMOID else raw) / (1.0 + tl.exp(-raw))
    if GATE_FIRST:
        x32 *= activated
    x32 *= tl.rsqrt(tl.sum(x32 * x32, 1)[:, None] / SIZE + eps)
    x32 *= tl.load(weight + channel, live).to(tl.float32)
    if not GATE_FIRST:
        x32 *= activated
    tl.store(normed + token * (GROUPS * SIZE) + channel, x32, live)
