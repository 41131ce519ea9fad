"""Cuts a step's attention into jobs, on the device, once for all layers.

A job is the work of one program: some consecutive tokens of one sequence against a range of its
keys. A sequence with few new tokens makes short jobs, and any other makes long jobs, which have a
taller tile. If a sequence holds more than a fair share of its kind's work, its keys are split into
pieces (flash decoding). Each piece writes a partial result, and merge jobs combine those.

With a sharded cache, a job's range still counts all keys, but work counts one shard's.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.triton.launch import blocks_of, launch

_FIELDS = tl.constexpr(8)
_FEW_TOKENS = tl.constexpr(8)
_MAX_PIECES = tl.constexpr(128)  # per sequence, since one program merges all of a head's pieces
# The fewest keys in a piece. With fewer, writing and merging a partial result costs more than the
# split saves.
_MIN_SHORT_PIECE = tl.constexpr(128)
_MIN_LONG_PIECE = tl.constexpr(1024)


@dataclass(frozen=True, slots=True)
class Cut:
    """All that a step's jobs depend on besides its batch. Layers that agree on it share them."""

    behind: int
    ahead: int
    """A query sees keys from `behind` positions before it to `ahead` after it."""
    short_tokens: int
    long_tokens: int
    """The most tokens in a short job, and in a long one."""
    short_shares: int
    long_shares: int
    """How many fair shares each kind's work is divided into."""


@dataclass(frozen=True, slots=True)
class TileMap:
    """Each list is [1 + jobs, fields], with room for any batch of this shape.

    The first value of each list is its number of real jobs.
    """

    short: Tensor
    long: Tensor
    merges: Tensor
    partial_tokens: int
    """Room for the partial results. A piece writes one for each token of its sequence."""


def map_tiles(batch: Batch, cut: Cut) -> TileMap:
    tokens, sequences = len(batch.tokens), len(batch.rows)
    few = _FEW_TOKENS.value
    short = min(tokens, sequences * blocks_of(few, cut.short_tokens))
    # A split short job has fewer pieces than its fair shares plus one, and at least one share.
    merges = min(short, cut.short_shares)
    partial_tokens = (merges + cut.short_shares) * min(cut.short_tokens, few, tokens)
    short += cut.short_shares

    long = 0
    if long_sequences := min(sequences, tokens // (few + 1)):
        # A split long job has no more pieces than fair shares, and at least two of them.
        long = long_sequences + (tokens - long_sequences) // cut.long_tokens + cut.long_shares
        merges += cut.long_shares // 2 * blocks_of(cut.long_tokens, cut.short_tokens)
        partial_tokens += cut.long_shares * min(cut.long_tokens, tokens)

    lists = [batch.rows.new_empty((1 + size, _FIELDS.value)) for size in (short, long, merges)]
    launch(
        _map_tiles, (1,),
        batch.rows, batch.query_start_loc, batch.seq_lens, *lists,
        sequences, cut.behind, cut.ahead, cut.short_shares, cut.long_shares,
        SHORT=cut.short_tokens, LONG=cut.long_tokens, SHARDS=batch.shard.size,
        BLOCK=256, num_warps=8,
    )  # fmt: skip
    return TileMap(lists[0], lists[1], lists[2], partial_tokens)


@triton.jit
def read_job(jobs, index):
    """Return a job's row, first token, token count, first position, key range, and part.

    The part is the index of its first token's partial result, or negative if the job writes the
    output itself.
    """
    job = jobs + (1 + index) * _FIELDS
    row, token, count = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    return row, token, count, tl.load(job + 3), tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)


@triton.jit
def read_merge(merges, index):
    """Return a merge job's first token, token count, pieces, first part, and parts' stride."""
    job = merges + (1 + index) * _FIELDS
    return tl.load(job), tl.load(job + 1), tl.load(job + 2), tl.load(job + 3), tl.load(job + 4)


@triton.jit
def _write(jobs, index, live, fields):
    for field in tl.static_range(len(fields)):
        tl.store(jobs + (1 + index) * _FIELDS + field, fields[field], live)


@triton.jit
def _read_sequences(starts, lengths, index, sequences, behind, SHARDS: tl.constexpr):
    """Return the sequences' first tokens, numbers of tokens, lengths, and numbers of seen keys.

    A sequence of length 0 is left to another kernel, and gets no jobs.
    """
    start = tl.load(starts + index, index < sequences, other=0)
    count = tl.load(starts + index + 1, index < sequences, other=0) - start
    length = tl.load(lengths + index, count > 0, other=0)
    count = tl.minimum(count, length)
    return start, count, length, tl.cdiv(length - tl.maximum(length - count - behind, 0), SHARDS)


@triton.jit
def _places(sizes, used):
    """Lay runs of these sizes end to end after `used` entries. Return their starts, and the end."""
    return used + tl.cumsum(sizes, 0) - sizes, used + tl.sum(sizes, 0)


@triton.jit
def _fair_share(work, shares, min_share):
    return tl.maximum(tl.minimum(tl.cdiv(tl.sum(work, 0), shares), 2**30).to(tl.int32), min_share)


@triton.jit(do_not_specialize=["sequences", "behind", "ahead", "short_shares", "long_shares"])
def _map_tiles(
    rows, starts, lengths, short, long, merges, sequences, behind, ahead, short_shares, long_shares,
    SHORT: tl.constexpr, LONG: tl.constexpr, SHARDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    short_work, long_work = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        start, count, length, keys = _read_sequences(
            starts, lengths, index, sequences, behind, SHARDS
        )
        short_work += tl.where(count <= _FEW_TOKENS, tl.cdiv(count, SHORT), 0).to(tl.int64) * keys
        long_work += tl.where(count > _FEW_TOKENS, tl.cdiv(count, LONG), 0).to(tl.int64) * keys
    short_share = _fair_share(short_work, short_shares, _MIN_SHORT_PIECE)
    long_share = _fair_share(long_work, long_shares, _MIN_LONG_PIECE)

    shorts, longs, merged, parts = 0, 0, 0, 0
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        start, count, length, keys = _read_sequences(
            starts, lengths, index, sequences, behind, SHARDS
        )
        row = tl.load(rows + index, count > 0, other=0)
        is_short = count <= _FEW_TOKENS
        # An SM holds one long job at a time, so one piece too many would cost a whole wave.
        pieces = tl.where(is_short, tl.cdiv(keys, short_share), keys // long_share)
        pieces = tl.minimum(tl.maximum(pieces, 1), _MAX_PIECES)
        split_tokens = tl.where(pieces > 1, count, 0)
        part, parts = _places(split_tokens * pieces, parts)

        few, many = tl.where(is_short, count, 0), tl.where(is_short, 0, count)
        shorts = _add_jobs(
            short, shorts, row, start, few, length, pieces, part, behind, ahead, SHORT, SHARDS
        )
        longs = _add_jobs(
            long, longs, row, start, many, length, pieces, part, behind, ahead, LONG, SHARDS
        )

        tiles = tl.cdiv(split_tokens, SHORT)
        first, merged = _places(tiles, merged)
        for tile in range(tl.max(tiles, 0)):
            done = tile * SHORT
            fields = start + done, tl.minimum(count - done, SHORT), pieces, part + done, count
            _write(merges, first + tile, tile < tiles, fields)

    tl.store(short, shorts)
    tl.store(long, longs)
    tl.store(merges, merged)


@triton.jit
def _add_jobs(
    jobs, used, row, start, count, length, pieces, part, behind, ahead,
    TOKENS: tl.constexpr, SHARDS: tl.constexpr,
):  # fmt: skip
    """Write a job for each tile and piece of each sequence. Return the list's new length."""
    tiles = tl.cdiv(count, TOKENS)
    first, used = _places(tiles * pieces, used)
    for job in range(tl.max(tiles * pieces, 0)):
        # Neighbouring jobs read the same keys, from L2. The last tile sees the most keys, so it
        # starts first.
        piece, tile = job // tl.maximum(tiles, 1), tiles - 1 - job % tl.maximum(tiles, 1)
        done = tile * TOKENS
        held, position = tl.minimum(count - done, TOKENS), length - count + done
        first_key = tl.maximum(position - behind, 0)
        end_key = tl.minimum(position + held + ahead, length)
        size = tl.cdiv(end_key - first_key, pieces * (64 * SHARDS)) * (
            64 * SHARDS
        )  # whole tiles of keys
        first_key += piece * size
        fields = (
            row, start + done, held, position, first_key, tl.minimum(first_key + size, end_key),
            tl.where(pieces > 1, part + piece * count + done, -1),
        )  # fmt: skip
        _write(jobs, first + job, job < tiles * pieces, fields)
    return used
