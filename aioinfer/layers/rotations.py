"""Finds the cosines and sines that RoPE turns a step's tokens by."""

from functools import partial

import torch
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.rope import RopeSpec


class Rotations:
    def __init__(self, b: Builder, rope: RopeSpec) -> None:
        self._cos_sin_cache = b.rope(rope)
        self._axes = None
        if rope.axes:
            self._axes = b.constant("mrope_axes", partial(torch.tensor, rope.axes, device=b.device))

    def __call__(self, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """Return each token's row in a table of cosines and sines, and that table.

        Rows are the tokens' positions, except under M-RoPE, where a table is made for the step.
        """
        table = self._cos_sin_cache
        batch = ctx.batches[0]
        if self._axes is None or batch.media is None or batch.media.rope_offsets is None:
            return batch.positions, table
        offsets = batch.media.rope_offsets

        def gather() -> tuple[Tensor, Tensor]:
            positions = batch.positions[:, None] + offsets[:, self._axes]
            rows = torch.arange(len(positions), device=table.device).int()
            return rows, table.gather(0, positions.long()[:, None].expand(-1, 2, -1))

        return ctx.once((Rotations, id(table)), gather)
