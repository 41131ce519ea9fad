"""Low-rank adapters by batched products, which read the table where it lies, and only once.

Tokens are gathered by slot. Neighbouring slots of like size are padded and share their products.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aioinfer.batch import LowRank
from aioinfer.kernels import Adapt

# Costs, in units of multiplying one token by one line of a slot. Measured on a small model.
_READING_A_LINE = 12
_ANOTHER_RUN = 200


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
        return _ANOTHER_RUN + self.slots * self.rank * (_READING_A_LINE + self.tokens)


def plan_adapters(slots: Tensor, ranks: Tensor) -> Adapt:
    slot_of, rank_of = slots.cpu().numpy(), ranks.cpu().numpy()
    adapted = np.flatnonzero((slot_of >= 0) & (rank_of[slot_of] > 0))
    if not len(adapted):
        return lambda y, x, weights: None
    counts = np.bincount(slot_of[adapted], minlength=len(rank_of))
    runs = list(_runs(counts.tolist(), rank_of.tolist()))

    first_rows, rows = np.zeros_like(counts), 0
    for run in runs:
        first_rows[run.first : run.first + run.slots] = rows + run.tokens * np.arange(run.slots)
        rows += run.rows
    by_slot = adapted[np.argsort(slot_of[adapted], kind="stable")]
    own_rows = np.arange(len(by_slot)) + np.repeat(first_rows - counts.cumsum() + counts, counts)
    # Rows of padding compute on any token, and nothing reads them. Tokens that have no adapter
    # read one further row, of zeros.
    token_of_row, row_of_token = np.full(rows, adapted[0]), np.full(len(slot_of), rows)
    token_of_row[own_rows], row_of_token[by_slot] = by_slot, own_rows
    gather, scatter = (torch.from_numpy(x).to(slots.device) for x in (token_of_row, row_of_token))
    benches: dict[tuple[int, tuple[int, ...]], _Bench] = {}

    def adapt(y: Tensor, x: Tensor, weights: LowRank) -> None:
        shape = x.shape[1], weights.parts
        if shape not in benches:
            benches[shape] = _Bench(runs, x, weights.parts)
        benches[shape].adapt(y, x, weights, gather, scatter)

    return adapt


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


class _Bench:
    """Buffers for one shape of `Linear`. Layers share them, as a view costs a fair part of a
    product this small."""

    def __init__(self, runs: list[_Run], x: Tensor, parts: tuple[int, ...]) -> None:
        sizes = [run.rows for run in runs]

        def by_run(rows: Tensor) -> list[Tensor]:
            pairs = zip(runs, rows[: sum(sizes)].split_with_sizes(sizes), strict=True)
            return [own.view(run.slots, run.tokens, -1) for run, own in pairs]

        self._inputs = x.new_empty((sum(sizes), x.shape[1]))
        # A buffer for each part, since `bmm` is one parallel call only if its result is contiguous.
        self._gains = [x.new_empty((sum(sizes) + 1, size)) for size in parts]
        for gains in self._gains:
            gains[-1].zero_()
        inputs = by_run(self._inputs)
        self._products = [list(zip(runs, inputs, by_run(g), strict=True)) for g in self._gains]

    def adapt(
        self, y: Tensor, x: Tensor, weights: LowRank, gather: Tensor, scatter: Tensor
    ) -> None:
        down, up, parts = weights.down, weights.up, weights.parts
        down_slot, down_line, down_part, _ = down.stride()
        up_slot, up_line, _ = up.stride()
        down_at, up_at, width = int(down.storage_offset()), int(up.storage_offset()), x.shape[1]
        torch.index_select(x, 0, gather, out=self._inputs)
        for size, products in zip(parts, self._products, strict=True):
            for run, inputs, gains in products:
                # down[slots, :rank, part].mT and up[slots, :rank, outputs], in one call each
                shrink = down.as_strided(
                    (run.slots, width, run.rank),
                    (down_slot, 1, down_line),
                    down_at + run.first * down_slot,
                )
                expand = up.as_strided(
                    (run.slots, run.rank, size), (up_slot, up_line, 1), up_at + run.first * up_slot
                )
                torch.bmm(torch.bmm(inputs, shrink), expand, out=gains)
            down_at += down_part
            up_at += size
        for outputs, gains in zip(y.split_with_sizes(parts, 1), self._gains, strict=True):
            outputs.add_(gains.index_select(0, scatter))
