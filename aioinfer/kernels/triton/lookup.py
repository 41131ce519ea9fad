"""Prompt lookup: one program scans a row."""

import triton
import triton.language as tl
from torch import Tensor

from aioinfer.kernels.triton.launch import launch, power_of_two
from aioinfer.specs.messages import Speculation


def look_up(tokens: Tensor, rows: Tensor, ends: Tensor, how: Speculation) -> Tensor:
    drafts = tokens.new_empty((len(rows), how.tokens))
    launch(
        _look_up, (len(rows),), tokens, rows, ends, drafts, tokens.stride(0),
        LEAST=how.min_match, LONGEST=how.max_match, DRAFTS=how.tokens,
        AHEAD=power_of_two(how.tokens), BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return drafts


@triton.jit(do_not_specialize=["stride"])
def _look_up(
    tokens, rows, ends, drafts, stride,
    LEAST: tl.constexpr, LONGEST: tl.constexpr, DRAFTS: tl.constexpr,
    AHEAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(0)
    own = tokens + tl.load(rows + line).to(tl.int64) * stride
    last = tl.load(ends + line)
    best = tl.zeros([BLOCK], tl.int64)  # a match's length, above its place
    for base in range(0, last, BLOCK):
        place = base + tl.arange(0, BLOCK)
        same, length = place < last, tl.zeros([BLOCK], tl.int32)
        for back in range(LONGEST):
            earlier = tl.load(own + place - back, same & (place >= back), other=-1)
            same = earlier == tl.load(own + last - back, last >= back, other=-2)
            length += same.to(tl.int32)
        best = tl.maximum(best, tl.where(length > 0, (length.to(tl.int64) << 32) | place, 0))
    found = tl.max(best, 0)
    match, start = (found >> 32).to(tl.int32), found.to(tl.int32)

    ahead = tl.arange(0, AHEAD)
    draft = tl.load(own + tl.minimum(start + 1 + ahead % tl.maximum(last - start, 1), last))
    tl.store(own + last + 1 + ahead, draft, ahead < DRAFTS)
    earned = tl.where(ahead <= match - LEAST, draft, -1)
    tl.store(drafts + line * DRAFTS + ahead, earned, ahead < DRAFTS)
