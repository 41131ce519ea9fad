"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Ranks split it by heads."""

import torch
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import Linear, RowParallelLinear
from aioinfer.layers.manifest import Part, Projection
from aioinfer.layers.recurrent import Recurrence, RecurrentSpec
from aioinfer.quantization.format import StoredMatrix
from aioinfer.specs.parallel import Heads, Split


class GatedDeltaNet:
    def __init__(
        self, b: Builder, hidden_size: int, spec: RecurrentSpec, grouped_by_key_head: bool
    ) -> None:
        """With `grouped_by_key_head`, the checkpoint stores projections key head by key head."""
        heads = b.split_heads(spec.heads, spec.key_heads)
        hidden = Split.whole(hidden_size)
        keys = heads.kv.times(spec.key_dim)
        values = heads.queries.times(spec.value_dim)
        qkv = [("in_proj_qkv", each) for each in (keys, keys, values)]
        qkvz = b.projection([*qkv, ("in_proj_z", values)], hidden)
        ba = b.projection([("in_proj_b", heads.queries), ("in_proj_a", heads.queries)], hidden)
        conv_channels = [part.rows for part in qkvz.parts[:3]]
        if grouped_by_key_head:
            widths = [spec.key_dim] * 2, [spec.value_dim] * 2
            qkvz = _ungrouped(b.name("in_proj_qkvz"), hidden_size, heads, *widths)
            ba = _ungrouped(b.name("in_proj_ba"), hidden_size, heads, [], [1, 1])

        # Two products, because quantized checkpoints leave the small `ba` unquantized.
        self._qkvz = Linear(b, qkvz, None)
        self._ba = Linear(b, ba, None)
        norm_weight = b.read("norm.weight", spec.value_dim, dtype=torch.float32)
        self._recurrence = Recurrence(
            b,
            spec,
            heads,
            stride=qkvz.rows,
            conv_channels=conv_channels,
            conv_bias=False,
            norm_weight=b.derived(lambda x: x.repeat(len(heads.queries.own), 1), norm_weight),
            delta_rule=True,
        )
        self._out_proj = RowParallelLinear(b, "out_proj", values, hidden_size)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        beta, dt = self._ba(x, ctx).chunk(2, 1)
        return self._out_proj(self._recurrence(self._qkvz(x, ctx), dt, beta, ctx), ctx)


def _ungrouped(
    name: str, inputs: int, heads: Heads, key_widths: list[int], widths: list[int]
) -> Projection:
    """The rank's rows, field by field, of a matrix that is stored key head by key head.

    A key head's rows hold first its own fields, with the sizes `key_widths`. Then come the fields
    with the sizes `widths`, each once for every value head that shares the key head.
    """
    sharing = heads.queries.size // heads.kv.size
    block = sum(key_widths) + sharing * sum(widths)
    matrix = StoredMatrix(name, heads.kv.size * block, inputs)
    fields = [(width, heads.kv.own, 1) for width in key_widths]
    fields += [(width, heads.queries.own, sharing) for width in widths]
    parts = []
    offset = 0
    for width, own, in_block in fields:
        starts = (head // in_block * block + offset + head % in_block * width for head in own)
        parts += [Part(matrix, range(start, start + width)) for start in starts]
        offset += in_block * width
    return Projection(tuple(parts), range(inputs))
