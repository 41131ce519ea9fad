"""Embeds hashed n-grams. A program takes one token, and requests all of its heads' rows at once.

The table is in host memory, so a step waits for the bus's latency once, and not once for each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.ngrams import NVFP4_GROUP, NgramHash, NgramTable
from aioinfer.kernels.triton.entries import row_of
from aioinfer.kernels.triton.float8 import as_stored, widen
from aioinfer.kernels.triton.launch import launch, power_of_two

_GROUP = tl.constexpr(NVFP4_GROUP)


def embed_ngrams(batch: Batch, hashing: NgramHash, table: NgramTable, dtype: torch.dtype) -> Tensor:
    assert batch.token_table is not None
    tokens = len(batch.tokens)
    heads = len(hashing.primes)
    output = batch.tokens.new_empty((tokens, heads * table.size), dtype=dtype)
    group_scales = None if table.group_scales is None else as_stored(table.group_scales)[0]
    launch(
        _embed_ngrams, (tokens,),
        output, batch.tokens, batch.positions, batch.rows, batch.query_start_loc, batch.token_table,
        hashing.multipliers, hashing.primes, hashing.offsets,
        as_stored(table.values)[0], table.scale, group_scales,
        len(batch.rows), batch.token_table.stride(0), len(table.values), hashing.eos_token_id,
        LONGEST=len(hashing.multipliers), HEADS=heads, LINES=power_of_two(heads),
        SIZE=table.size, COLUMNS=power_of_two(table.size), num_warps=8,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["sequences", "token_stride", "table_rows", "eos_token_id"])
def _embed_ngrams(
    output, tokens, positions, rows, starts, token_table, multipliers, primes, offsets,
    values, scale, group_scales, sequences, token_stride, table_rows, eos_token_id,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, LINES: tl.constexpr,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    head = tl.arange(0, LINES)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (head < HEADS) & (column < SIZE)
    found = tl.zeros([LINES, COLUMNS], tl.float32)
    if token < tl.load(starts + sequences):
        position = tl.load(positions + token)
        history = token_table + row_of(token, rows, starts, sequences) * token_stride + position
        hashes = tl.zeros([LINES, 1], tl.int64) + tl.load(tokens + token) * tl.load(multipliers)
        has_ended = position < 0
        for back in tl.static_range(1, LONGEST):
            earlier = tl.load(history - back, (position >= back) & ~has_ended, other=eos_token_id)
            has_ended = earlier == eos_token_id
            reaches_back = head >= (back - 1) * (HEADS // (LONGEST - 1))
            hashes ^= tl.where(reaches_back, earlier * tl.load(multipliers + back), 0)
        row = hashes % tl.load(primes + head, head < HEADS, other=1)
        row += tl.load(offsets + head, head < HEADS, other=0)
        is_held = (head < HEADS) & (row >= 0) & (row < table_rows)
        if group_scales is None:
            stored = tl.load(values + row * SIZE + column, is_held & (column < SIZE), other=0)
            found = (stored if scale is None else widen(stored, 3, False)).to(tl.float32)
        else:
            found = _load_nvfp4(values, group_scales, row, is_held, SIZE, COLUMNS)
        if scale is not None:
            found *= tl.load(scale)
    tl.store(output + (token.to(tl.int64) * HEADS + head) * SIZE + column, found, live)


@triton.jit
def _load_nvfp4(values, group_scales, row, is_held, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    LINES: tl.constexpr = row.shape[0]
    pair = tl.arange(0, COLUMNS // 2)[None, :]
    pairs = tl.load(values + row * (SIZE // 2) + pair, is_held & (pair < SIZE // 2), other=0)
    group = tl.arange(0, COLUMNS // _GROUP)[None, :]
    scales = group_scales + row * (SIZE // _GROUP) + group
    scales = widen(tl.load(scales, is_held & (group < SIZE // _GROUP), other=0), 3, False)
    codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), [LINES, COLUMNS // _GROUP, _GROUP])
    # With its exponent and mantissa moved into an e4m3, an e2m1 code means 1/64 of its value.
    decoded = widen(((codes & 8) << 4 | (codes & 7) << 2).to(tl.uint8), 3, False).to(tl.float32)
    return tl.reshape(decoded * (64.0 * scales.to(tl.float32))[:, :, None], [LINES, COLUMNS])
