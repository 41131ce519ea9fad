"""A rank's part of the LoRA adapters on the device: one table, so that a swap is one copy.

Row r of a slot holds row r of every projection's down matrix (LoRA's A), and column r of its up
matrix (B).
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.kernels.batch import LowRank
from aioinfer.kernels.shapes.lora import LoRAShape
from aioinfer.layers.manifest import Projection
from aioinfer.quantization.format import window

_ALIGNMENT = 8  # in values, so at least 16 bytes


class AdapterTable:
    """Each linear layer has columns for its parts' down matrices, and then for their up ones."""

    def __init__(
        self,
        linears: Sequence[Projection],
        slots: int,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        *starts, columns = accumulate(map(columns_for, linears), initial=0)
        self.values = torch.zeros((slots, rank, columns), dtype=dtype, device=device)
        self.ranks = torch.zeros(slots, dtype=torch.int32, device=device)
        self._starts = dict(zip(linears, starts, strict=True))

    def low_rank(self, linear: Projection) -> LowRank:
        down, up = self._views(self.values, linear)
        return LowRank(down, up, _part_sizes(linear))

    def lay_out(
        self, adapter: AdapterSpec, stored: Mapping[str, Tensor], slot_rows: Tensor
    ) -> None:
        """Write an adapter into `slot_rows`, zeros of [its rank, columns], as a slot holds it."""
        for linear in self._starts:
            downs, ups = self._views(slot_rows, linear)
            ups_by_part = ups.split(list(_part_sizes(linear)), -1)
            for (name, spans), down, up in zip(
                _parts(linear), downs.unbind(1), ups_by_part, strict=True
            ):
                if pair := adapter.pairs.get(name):
                    rows = torch.cat([stored[pair.up][window(span)] for span in spans])
                    _fill(down, stored[pair.down][:, window(linear.columns)], name)
                    _fill(up, rows.T.float() * pair.scale, name)

    def swap_in(self, slot: int, slot_rows: Tensor) -> None:
        self.values[slot, : len(slot_rows)].copy_(slot_rows, non_blocking=True)
        self.values[slot, len(slot_rows) :].zero_()
        self.ranks[slot].fill_(len(slot_rows))

    def _views(self, table: Tensor, linear: Projection) -> tuple[Tensor, Tensor]:
        """A projection's down matrices [..., parts, inputs] and up matrices [..., outputs]."""
        first = self._starts[linear]
        inputs = len(linear.columns)
        parts = len(_parts(linear))
        middle = first + parts * _aligned(inputs)
        downs = table[..., first:middle].unflatten(-1, (parts, -1))
        return downs[..., :inputs], table[..., middle : middle + linear.rows]


def columns_for(linear: Projection) -> int:
    return len(_parts(linear)) * _aligned(len(linear.columns)) + _aligned(linear.rows)


def lora_shapes(linears: Iterable[Projection], max_rank: int) -> set[LoRAShape]:
    return {
        LoRAShape(inputs=len(linear.columns), parts=_part_sizes(linear), max_rank=max_rank)
        for linear in linears
    }


def _parts(linear: Projection) -> list[tuple[str, list[range]]]:
    """Neighbouring rows of one stored matrix share its down matrix, so they make one part."""
    runs = groupby(linear.parts, lambda part: part.matrix.name)
    return [(name, [part.rows for part in run]) for name, run in runs]


def _part_sizes(linear: Projection) -> tuple[int, ...]:
    return tuple(sum(map(len, spans)) for _, spans in _parts(linear))


def _fill(target: Tensor, values: Tensor, name: str) -> None:
    if not target[: len(values)].copy_(values).isfinite().all():
        raise ValueError(f"{name} has values that are not finite in {target.dtype}")


def _aligned(columns: int) -> int:
    return -(-columns // _ALIGNMENT) * _ALIGNMENT
