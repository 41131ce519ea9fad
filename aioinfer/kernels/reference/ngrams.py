"""Embeds hashed n-grams. No value is read on the host, so a graph or a tape can hold this work."""

import torch
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.ngrams import NVFP4_GROUP, NgramHash, NgramTable
from aioinfer.kernels.reference.compression import rows_of_tokens


def embed_ngrams(batch: Batch, hashing: NgramHash, table: NgramTable, dtype: torch.dtype) -> Tensor:
    assert batch.token_table is not None
    longest = hashing.multipliers.shape[0]
    positions = batch.positions[:, None] - torch.arange(1, longest, device=batch.tokens.device)
    earlier = batch.token_table[rows_of_tokens(batch)[:, None], positions.clamp(min=0)]
    has_ended = ((positions < 0) | (earlier == hashing.eos_token_id)).cumsum(1) > 0
    terms = earlier.masked_fill(has_ended, hashing.eos_token_id) * hashing.multipliers[1:]
    hashes = [batch.tokens * hashing.multipliers[:1]]
    for term in terms.unbind(1):
        hashes.append(hashes[-1] ^ term)
    by_head = torch.stack(hashes[1:], 1)[..., None] % hashing.primes.view(longest - 1, -1)
    rows = by_head.flatten(1) + hashing.offsets
    held = rows.clamp(0, table.values.shape[0] - 1)
    return _dequantized(table, held).masked_fill_((held != rows)[..., None], 0).flatten(1).to(dtype)


def _dequantized(table: NgramTable, rows: Tensor) -> Tensor:
    if table.scale is None:
        return table.values[rows]
    if table.group_scales is None:
        return _float8_rows(table.values, rows) * table.scale
    pairs = table.values[rows]
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    # With its exponent and mantissa moved into an e4m3, an e2m1 code means 1/64 of its value.
    values = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
    scales = _float8_rows(table.group_scales, rows) * table.scale
    return values * scales.repeat_interleave(NVFP4_GROUP, -1)


def _float8_rows(values: Tensor, rows: Tensor) -> Tensor:
    return values.view(torch.uint8)[rows].view(values.dtype).float()
