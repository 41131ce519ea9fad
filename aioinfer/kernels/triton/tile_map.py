"""Cuts a step's attention into jobs, on the device, once for all layers.

A job is some consecutive tokens of one sequence against a range of its keys. A sequence of many
tokens makes long jobs. One of few tokens makes short jobs, and if it holds more than a fair share
of the step's keys, they are split into pieces, whose partial results a merge job then joins.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.kernels.triton.launch import blocks_of, launch

_FIELDS = tl.constexpr(8)
_FEW_TOKENS = 8
_LEAST_PIECE = 128  # keys: below this, a merge costs more than the split saves
_MOST_PIECES = 128  # of one sequence, since one program merges them


@dataclass(frozen=True, slots=True)
class TileMap:
    """Each list is as long as any batch of this shape could need."""

    totals: Tensor  # [3] how many entries of each list below are real
    short: Tensor  # [jobs, fields]
    long: Tensor
    merges: Tensor
    most_short: int
    most_long: int
    most_merges: int
    most_parts: int
    """Partial results. Each piece of a split job writes one."""


def map_tiles(
    batch: Batch, behind: int, ahead: int, short_tokens: int, long_tokens: int, shares: int
) -> TileMap:
    """A query sees keys from `behind` positions before it to `ahead` after it.

    Jobs hold at most `short_tokens` or `long_tokens`. A fair share is one in `shares`.
    """
    tokens, sequences = len(batch.tokens), len(batch.rows)
    unsplit = min(tokens, sequences * blocks_of(_FEW_TOKENS, short_tokens))
    long_sequences = min(sequences, tokens // (_FEW_TOKENS + 1))
    most_long = long_sequences and long_sequences + (tokens - long_sequences) // long_tokens
    # Only jobs above a fair share are split, and each into fewer pieces than its shares plus one.
    most_merges = min(unsplit, shares)
    most_short = unsplit + shares

    def jobs(most: int) -> Tensor:
        return batch.rows.new_empty((max(most, 1), _FIELDS.value))

    plan = TileMap(
        batch.rows.new_empty(3), jobs(most_short), jobs(most_long), jobs(most_merges),
        most_short, most_long, most_merges, most_parts=most_merges + shares,
    )  # fmt: skip
    launch(
        _map_tiles, (1,),
        batch.rows, batch.query_start_loc, batch.seq_lens,
        plan.totals, plan.short, plan.long, plan.merges,
        sequences, behind, ahead, shares,
        SHORT=short_tokens, LONG=long_tokens, FEW=_FEW_TOKENS,
        LEAST_PIECE=_LEAST_PIECE, MOST_PIECES=_MOST_PIECES, BLOCK=256, num_warps=8,
    )  # fmt: skip
    return plan


@triton.jit
def read_job(jobs, index):
    """Return its row, first token, tokens, first position, first key, end of keys, and part.

    The part is where its partial result goes, or negative if it writes the output itself. A merge
    job has the first of its parts there, and the number of its pieces in place of the end of keys.
    """
    job = jobs + index * _FIELDS
    row, token, count = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    return row, token, count, tl.load(job + 3), tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)


@triton.jit
def _write_jobs(jobs, index, live, row, token, count, position, first_key, end_key, part):
    job = jobs + index * _FIELDS
    tl.store(job, row, live)
    tl.store(job + 1, token, live)
    tl.store(job + 2, count, live)
    tl.store(job + 3, position, live)
    tl.store(job + 4, first_key, live)
    tl.store(job + 5, end_key, live)
    tl.store(job + 6, part, live)


@triton.jit
def _read_sequences(starts, lengths, index, sequences, behind):
    """Return their first tokens, numbers of tokens, lengths, and the first keys that they see."""
    start = tl.load(starts + index, index < sequences, other=0)
    count = tl.load(starts + index + 1, index < sequences, other=0) - start
    length = tl.load(lengths + index, count > 0, other=0)
    return start, count, length, tl.maximum(length - count - behind, 0)


@triton.jit
def _places(sizes, used):
    """Lay runs of these sizes end to end after `used` entries. Return their starts, and the end."""
    return used + tl.cumsum(sizes, 0) - sizes, used + tl.sum(sizes, 0)


@triton.jit(do_not_specialize=["sequences", "behind", "ahead", "shares"])
def _map_tiles(
    rows, starts, lengths, totals, short, long, merges, sequences, behind, ahead, shares,
    SHORT: tl.constexpr, LONG: tl.constexpr, FEW: tl.constexpr,
    LEAST_PIECE: tl.constexpr, MOST_PIECES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    work = tl.zeros([BLOCK], tl.int64)
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        start, count, length, first_key = _read_sequences(starts, lengths, index, sequences, behind)
        work += tl.where(count <= FEW, tl.cdiv(count, SHORT), 0).to(tl.int64) * (length - first_key)
    fair = tl.minimum(tl.cdiv(tl.sum(work, 0), shares), 2**30).to(tl.int32)
    fair = tl.maximum(fair, LEAST_PIECE)

    shorts, longs, merged, parts = 0, 0, 0, 0
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        start, count, length, first_key = _read_sequences(starts, lengths, index, sequences, behind)
        row = tl.load(rows + index, count > 0, other=0)
        position = length - count

        # Equal pieces, each a whole number of key tiles.
        keys = tl.maximum(length - first_key, 1)
        piece = tl.cdiv(tl.cdiv(keys, tl.minimum(tl.cdiv(keys, fair), MOST_PIECES)), 64) * 64
        pieces = tl.cdiv(keys, piece)
        tiles = tl.where(count <= FEW, tl.cdiv(count, SHORT), 0)
        split_tiles = tl.where(pieces > 1, tiles, 0)
        first_job, shorts = _places(tiles * pieces, shorts)
        first_merge, merged = _places(split_tiles, merged)
        first_part, parts = _places(split_tiles * pieces, parts)
        for job in range(tl.max(tiles * pieces, 0)):
            done = job // pieces * SHORT
            key = first_key + job % pieces * piece
            _write_jobs(
                short, first_job + job, job < tiles * pieces,
                row, start + done, tl.minimum(count - done, SHORT), position + done,
                key, tl.minimum(key + piece, length), tl.where(pieces > 1, first_part + job, -1),
            )  # fmt: skip
        for job in range(tl.max(split_tiles, 0)):
            done = job * SHORT
            _write_jobs(
                merges, first_merge + job, job < split_tiles,
                row, start + done, tl.minimum(count - done, SHORT), 0,
                0, pieces, first_part + job * pieces,
            )  # fmt: skip

        tiles = tl.where(count > FEW, tl.cdiv(count, LONG), 0)
        first_job, longs = _places(tiles, longs)
        for job in range(tl.max(tiles, 0)):
            done = (tiles - 1 - job) * LONG  # the last tile sees the most keys, so it starts first
            held = tl.minimum(count - done, LONG)
            _write_jobs(
                long, first_job + job, job < tiles,
                row, start + done, held, position + done, tl.maximum(position + done - behind, 0),
                tl.minimum(position + done + held + ahead, length), -1,
            )  # fmt: skip

    tl.store(totals, shorts)
    tl.store(totals + 1, longs)
    tl.store(totals + 2, merged)
