"""A rank's part of the adapters on the device: one table, so that a swap is one copy.

Line r of a slot holds line r of every projection's down matrix, and column r of its up matrix.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from aioinfer.batch import LowRank
from aioinfer.checkpoint.sharding import ALIGNMENT, Shard
from aioinfer.checkpoint.spec import AdapterSpec


@dataclass(frozen=True, slots=True)
class _Share:
    """This rank's inputs and outputs of a projection, and the table's columns for them."""

    inputs: range
    outputs: range
    down: int
    up: int


class AdapterTable:
    def __init__(
        self, shard: Shard, slots: int, rank: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.values = torch.zeros((slots, rank, shard.adapter_columns), dtype=dtype, device=device)
        self.ranks = torch.zeros(slots, dtype=torch.int32, device=device)
        self._projections = shard.spec.projections()
        self._shares: dict[str, _Share] = {}
        self._used = 0

    def reserve(self, outputs: Mapping[str, range | None], inputs: range | None) -> LowRank:
        """Columns for a `Linear` of these projections."""
        first, sizes = self._used, self._projections
        inputs = inputs or range(sizes[next(iter(outputs))].inputs)
        stride = _aligned(len(inputs))
        start = end = first + len(outputs) * stride
        for part, (name, rows) in enumerate(outputs.items()):
            rows = rows or range(sizes[name].outputs)
            self._shares[name] = _Share(inputs, rows, first + part * stride, end)
            end += len(rows)
        self._used = _aligned(end)
        return LowRank(
            down=self.values[..., first:start].unflatten(2, (-1, stride))[..., : len(inputs)],
            up=self.values[..., start:end],
            parts=tuple(len(self._shares[name].outputs) for name in outputs),
        )

    def lay_out(self, adapter: AdapterSpec, stored: Mapping[str, Tensor], lines: Tensor) -> None:
        """Fill zeros [the adapter's rank, columns] as a slot would hold the adapter."""
        for name in adapter.pairs.keys() & self._shares.keys():
            pair, share = adapter.pairs[name], self._shares[name]
            down = stored[pair.down][:, share.inputs.start : share.inputs.stop]
            own = stored[pair.up][pair.first :][share.outputs.start : share.outputs.stop]
            up = own.T.float() * pair.scale
            for first, values in (share.down, down), (share.up, up):
                target = lines[: len(values), first : first + values.shape[1]].copy_(values)
                if not target.isfinite().all():
                    raise ValueError(f"{name} has values that are not finite in {lines.dtype}")

    def swap_in(self, slot: int, lines: Tensor) -> None:
        self.values[slot, : len(lines)].copy_(lines, non_blocking=True)
        self.values[slot, len(lines) :].zero_()
        self.ranks[slot].fill_(len(lines))


def _aligned(columns: int) -> int:
    return -(-columns // ALIGNMENT) * ALIGNMENT
