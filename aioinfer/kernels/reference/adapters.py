"""LoRA in torch, by matmuls that read the adapter table in place.

A long span of tokens with one adapter is multiplied in place. Other tokens are gathered by slot,
and neighbouring slots of similar size are padded to share a `bmm`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels import Adapt
from aioinfer.kernels.batch import LowRank

_LONG_SPAN = 128  # for this many tokens, separate matmuls cost less than a gather and a scatter
# Costs, in units of multiplying one token by one rank of an adapter. Measured on a small model.
_READ_COST = 12
_RUN_COST = 500


def plan_adapters(slots: Tensor, ranks: Tensor) -> Adapt:
    slot_of = slots.cpu().numpy()
    rank_of = ranks.cpu().numpy()
    slot_of = np.where((slot_of >= 0) & (rank_of[slot_of] > 0), slot_of, -1)
    work: list[Adapt] = []
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(slot_of)) + 1).tolist(), len(slots)]):
        if end - start >= _LONG_SPAN and (slot := int(slot_of[start])) >= 0:
            work.append(partial(_adapt_span, slice(start, end), slot, int(rank_of[slot])))
            slot_of[start:end] = -1
    if (slot_of >= 0).any():
        work.append(_Gathered(slot_of, rank_of.tolist(), slots.device))

    def adapt(y: Tensor, x: Tensor, weights: LowRank) -> None:
        for add_to_output in work:
            add_to_output(y, x, weights)

    return adapt


def _adapt_span(
    tokens: slice, slot: int, rank: int, y: Tensor, x: Tensor, weights: LowRank
) -> None:
    inputs = x[tokens]
    downs = weights.down[slot, :rank].unbind(1)
    ups, ys = (z.split_with_sizes(weights.parts, 1) for z in (weights.up[slot, :rank], y[tokens]))
    for down, up, outputs in zip(downs, ups, ys, strict=True):
        outputs.addmm_(F.linear(inputs, down), up)


@dataclass(frozen=True, slots=True)
class _Run:
    """Consecutive slots, each padded to the most tokens and the highest rank among them."""

    first: int
    slots: int
    tokens: int
    rank: int

    @property
    def rows(self) -> int:
        return self.slots * self.tokens

    @property
    def cost(self) -> int:
        return _RUN_COST + self.slots * self.rank * (_READ_COST + self.tokens)


def _runs(counts: list[int], ranks: list[int]) -> Iterator[_Run]:
    """Join each slot in use to the run before it, if that costs less than a run of its own."""
    run, *others = (_Run(slot, 1, n, ranks[slot]) for slot, n in enumerate(counts) if n)
    for alone in others:
        slots = alone.first + 1 - run.first
        joined = _Run(run.first, slots, max(run.tokens, alone.tokens), max(run.rank, alone.rank))
        if joined.cost <= run.cost + alone.cost:
            run = joined
        else:
            yield run
            run = alone
    yield run


class _Buffers:
    """The scratch tensors for one shape of `Linear`.

    Layers share them, since at these sizes even making views is a large cost.
    """

    def __init__(self, runs: list[_Run], x: Tensor, parts: tuple[int, ...]) -> None:
        sizes = [run.rows for run in runs]

        def by_run(rows: Tensor) -> list[Tensor]:
            pairs = zip(runs, rows[: sum(sizes)].split_with_sizes(sizes), strict=True)
            return [run_rows.view(run.slots, run.tokens, -1) for run, run_rows in pairs]

        self.inputs = x.new_empty((sum(sizes), x.shape[1]))
        # Each part has its own buffer, since `bmm` is one parallel call only if its result is
        # contiguous.
        self.gains = [x.new_empty((sum(sizes) + 1, size)) for size in parts]
        for gains in self.gains:
            gains[-1].zero_()
        inputs = by_run(self.inputs)
        self.products = [list(zip(runs, inputs, by_run(g), strict=True)) for g in self.gains]


class _Gathered:
    """Applies the adapters of scattered tokens.

    Padding rows repeat a token, and their results are not read.

    `index_add_` is three times slower than gathering the results and adding them. So every token
    between the first and the last has a row added to it, which is a row of zeros if the token has
    no adapter.
    """

    def __init__(
        self, slot_of: NDArray[np.integer], ranks: list[int], device: torch.device
    ) -> None:
        tokens = np.flatnonzero(slot_of >= 0)
        counts = np.bincount(slot_of[tokens], minlength=len(ranks))
        self._runs = list(_runs(counts.tolist(), ranks))
        firsts = np.zeros_like(counts)
        rows = 0
        for run in self._runs:
            firsts[run.first : run.first + run.slots] = rows + run.tokens * np.arange(run.slots)
            rows += run.rows
        by_slot = tokens[np.argsort(slot_of[tokens], kind="stable")]
        own_rows = np.arange(len(tokens)) + np.repeat(firsts - counts.cumsum() + counts, counts)
        token_of_row = np.full(rows, tokens[0])
        token_of_row[own_rows] = by_slot
        row_of_token = np.full(len(slot_of), rows)
        row_of_token[by_slot] = own_rows

        self._tokens = slice(int(tokens[0]), int(tokens[-1]) + 1)
        self._gather = torch.from_numpy(token_of_row).to(device)
        self._scatter = torch.from_numpy(row_of_token[self._tokens]).to(device)
        self._buffers: dict[tuple[int, tuple[int, ...]], _Buffers] = {}

    def __call__(self, y: Tensor, x: Tensor, weights: LowRank) -> None:
        down, up, parts = weights.down, weights.up, weights.parts
        width = x.shape[1]
        if (buffers := self._buffers.get((width, parts))) is None:
            buffers = self._buffers[width, parts] = _Buffers(self._runs, x, parts)
        down_slot, down_rank, down_part, _ = down.stride()
        up_slot, up_rank, _ = up.stride()
        down_offset, up_offset = int(down.storage_offset()), int(up.storage_offset())

        torch.index_select(x, 0, self._gather, out=buffers.inputs)
        for size, products in zip(parts, buffers.products, strict=True):
            for run, inputs, gains in products:
                # down[slots, :rank, part].mT and up[slots, :rank, outputs], in one call each
                shrink = down.as_strided(
                    (run.slots, width, run.rank),
                    (down_slot, 1, down_rank),
                    down_offset + run.first * down_slot,
                )
                expand = up.as_strided(
                    (run.slots, run.rank, size),
                    (up_slot, up_rank, 1),
                    up_offset + run.first * up_slot,
                )
                torch.bmm(torch.bmm(inputs, shrink), expand, out=gains)
            down_offset += down_part
            up_offset += size
        ys = y[self._tokens].split_with_sizes(parts, 1)
        for outputs, gains in zip(ys, buffers.gains, strict=True):
            outputs.add_(gains.index_select(0, self._scatter))
