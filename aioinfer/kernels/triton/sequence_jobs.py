"""Cuts a step's sequences into jobs for the recurrent layers, on the device, once per step.

A job is the work of one program: a run of consecutive tokens of one sequence.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.launch import launch

UNLIMITED = 2**30
_FIELDS = tl.constexpr(8)


class Jobs(NamedTuple):
    table: Tensor  # [1 + capacity, fields]: a row with the number of real jobs, then the jobs
    capacity: int
    """The most jobs that any batch of this shape could need."""


def list_jobs(
    batch: Batch, *, shortest: int = 1, longest: int = UNLIMITED, size: int = UNLIMITED
) -> Jobs:
    """Cut the sequences of `shortest` to `longest` tokens into jobs of up to `size`."""
    tokens, sequences = len(batch.tokens), len(batch.rows)
    listed = min(sequences, tokens // shortest)
    capacity = listed and listed + (tokens - listed) // size
    table = batch.rows.new_empty((1 + capacity, _FIELDS.value))
    if capacity:
        launch(
            _list_jobs, (1,), batch.query_start_loc, batch.initial_slots, table,
            sequences, shortest, longest, size, BLOCK=256, num_warps=8,
        )  # fmt: skip
    return Jobs(table, capacity)


@triton.jit
def count_jobs(jobs):
    return tl.load(jobs)


@triton.jit
def read_job(jobs, index):
    """Return a job's first token and length, the same for its sequence, and the initial slot."""
    job = jobs + (1 + index) * _FIELDS
    token, start = tl.load(job).to(tl.int64), tl.load(job + 2).to(tl.int64)
    return token, tl.load(job + 1), start, tl.load(job + 3), tl.load(job + 4).to(tl.int64)


@triton.jit(
    do_not_specialize=["sequences", "shortest", "longest", "size"],
    do_not_specialize_on_alignment=["initial_slots"],
)
def _list_jobs(
    query_start_loc, initial_slots, jobs, sequences, shortest, longest, size, BLOCK: tl.constexpr
):
    listed = 0
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        start = tl.load(query_start_loc + index, index < sequences, other=0)
        length = tl.load(query_start_loc + index + 1, index < sequences, other=0) - start
        initial = tl.load(initial_slots + index, index < sequences)
        pieces = tl.where((length >= shortest) & (length <= longest), tl.cdiv(length, size), 0)
        first = 1 + listed + tl.cumsum(pieces, 0) - pieces
        for piece in range(tl.max(pieces, 0)):
            job, live = jobs + (first + piece) * _FIELDS, piece < pieces
            tl.store(job, start + piece * size, live)
            tl.store(job + 1, tl.minimum(length - piece * size, size), live)
            tl.store(job + 2, start, live)
            tl.store(job + 3, length, live)
            tl.store(job + 4, initial, live)
        listed += tl.sum(pieces, 0)
    tl.store(jobs, listed)
