"""Prompt lookup: one program scans a row."""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.specs.messages import Speculation


def look_up(tokens: Tensor, rows: Tensor, ends: Tensor, speculation: Speculation) -> Tensor:
    drafts = tokens.new_empty((len(rows), speculation.tokens))
    launch(
        _look_up, (len(rows),), tokens, rows, ends, drafts, tokens.stride(0),
        MIN_MATCH=speculation.min_match, MAX_MATCH=speculation.max_match,
        DRAFTS=speculation.tokens, AHEAD=power_of_two(speculation.tokens),
        BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return drafts


@triton.jit(do_not_specialize=["stride"])
def _look_up(
    tokens, rows, ends, drafts, stride,
    MIN_MATCH: tl.constexpr, MAX_MATCH: tl.constexpr, DRAFTS: tl.constexpr,
    AHEAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    seq = tl.program_id(0)
    history = tokens + tl.load(rows + seq).to(tl.int64) * stride
    last = tl.load(ends + seq)
    best = tl.zeros([BLOCK], tl.int64)  # a match's length, in the bits above its position
    for base in range(0, last, BLOCK):
        pos = base + tl.arange(0, BLOCK)
        same, length = pos < last, tl.zeros([BLOCK], tl.int32)
        for back in range(MAX_MATCH):
            earlier = tl.load(history + pos - back, same & (pos >= back), other=-1)
            same = earlier == tl.load(history + last - back, last >= back, other=-2)
            length += same.to(tl.int32)
        best = tl.maximum(best, tl.where(length > 0, (length.to(tl.int64) << 32) | pos, 0))
    found = tl.max(best, 0)
    match, start = (found >> 32).to(tl.int32), found.to(tl.int32)

    ahead = tl.arange(0, AHEAD)
    draft = tl.load(history + tl.minimum(start + 1 + ahead % tl.maximum(last - start, 1), last))
    tl.store(history + last + 1 + ahead, draft, ahead < DRAFTS)
    kept = tl.where(ahead <= match - MIN_MATCH, draft, -1)
    tl.store(drafts + seq * DRAFTS + ahead, kept, ahead < DRAFTS)
