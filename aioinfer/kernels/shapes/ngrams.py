"""The kernel that embeds hashed n-grams."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.ngrams import NVFP4_GROUP, NgramHash, NgramTable, TableFormat
from aioinfer.kernels.reference.compression import rows_of_tokens
from aioinfer.kernels.shapes import KernelShape

_EOS_TOKEN_ID = 1


class NgramShape(KernelShape, frozen=True, kw_only=True):
    longest: int
    heads: int
    size: int
    format: TableFormat
    dense_dtype: str
    """The type of an unquantized table's values."""

    kernel = "embed_ngrams"

    def results(self, kernels: Kernels, cases: Cases) -> Iterator[Tensor]:
        batch = self.batch(cases, [(1, 1), (1, 30), (3, 4), (9, 9)], vocab_size=4)
        # The rank lacks some rows of the first head, and some of the last.
        hashing = self.hashing(cases, rows_per_head=37, first_row=10)
        table = self.table(cases, 37 * self.heads - 20)
        embeddings = kernels.embed_ngrams(batch, hashing, table, cases.normal(1).dtype)
        yield embeddings[:-2].unflatten(1, (self.heads, -1))

    def batch(self, cases: Cases, sequences: Sequence[tuple[int, int]], vocab_size: int) -> Batch:
        batch, _ = cases.batch(sequences, 1, 1, padding=2)
        longest = max(length for _, length in sequences)
        table = _integers(cases, vocab_size, len(batch.block_table), longest).int()
        tokens = table[rows_of_tokens(batch), batch.positions]
        return replace(batch, tokens=tokens, token_table=table)

    def hashing(self, cases: Cases, rows_per_head: int, first_row: int = 0) -> NgramHash:
        multipliers = _integers(cases, 1 << 20, self.longest) * (2**24 + 1) | 1
        heads = cases.ints(range(self.heads)).long()
        sizes = rows_per_head - heads % 3
        return NgramHash(multipliers, sizes, heads * rows_per_head - first_row, _EOS_TOKEN_ID)

    def table(self, cases: Cases, rows: int) -> NgramTable:
        if self.format == "dense":
            return NgramTable(cases.normal(rows, self.size, dtype=getattr(torch, self.dense_dtype)))
        scale = cases.normal(1, dtype=torch.float32).abs() + 0.1
        if self.format == "float8":
            return NgramTable(cases.normal(rows, self.size).to(torch.float8_e4m3fn), scale)
        group_scales = cases.normal(rows, self.size // NVFP4_GROUP).abs().to(torch.float8_e4m3fn)
        pairs = _integers(cases, 256, rows, self.size // 2).to(torch.uint8)
        return NgramTable(pairs, scale, group_scales)


def _integers(cases: Cases, bound: int, *shape: int) -> Tensor:
    return cases.normal(*shape, dtype=torch.float32, scale=1 << 22).long() % bound
