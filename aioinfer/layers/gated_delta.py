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
        self, b: Builder, hidden_size: int, spec: RecurrentSpec, interleaved: bool
    ) -> None:
        """An `interleaved` checkpoint stores its projections key head by key head."""
        heads, hidden = b.split_heads(spec.heads, spec.key_heads), Split.whole(hidden_size)
        keys, values = heads.kv.times(spec.key_dim), heads.queries.times(spec.value_dim)
        qkv = [("in_proj_qkv", each) for each in (keys, keys, values)]
        qkvz = b.projection([*qkv, ("in_proj_z", values)], hidden)
        ba = b.projection([("in_proj_b", heads.queries), ("in_proj_a", heads.queries)], hidden)
        conv_channels = [part.rows for part in qkvz.parts[:3]]
        if interleaved:
            widths = [spec.key_dim] * 2, [spec.value_dim] * 2
            qkvz = _deinterleaved(b.name("in_proj_qkvz"), hidden_size, heads, *widths)
            ba = _deinterleaved(b.name("in_proj_ba"), hidden_size, heads, [], [1, 1])

        # Apart, since quantized checkpoints leave the small one as it is.
        self._qkvz, self._ba = Linear(b, qkvz, None), Linear(b, ba, None)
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


def _deinterleaved(
    name: str, inputs: int, heads: Heads, key_widths: list[int], widths: list[int]
) -> Projection:
    """The rank's rows, field by field, of a matrix that is stored key head by key head.

    Each key head's rows are its own fields, of `key_widths`, and then the fields of `widths`, each
    for all the heads that share it.
    """
    sharing = heads.queries.size // heads.kv.size
    block = sum(key_widths) + sharing * sum(widths)
    matrix = StoredMatrix(name, heads.kv.size * block, inputs)
    fields = [(width, heads.kv.own, 1) for width in key_widths]
    fields += [(width, heads.queries.own, sharing) for width in widths]
    parts, offset = [], 0
    for width, own, in_block in fields:
        starts = (head // in_block * block + offset + head % in_block * width for head in own)
        parts += [Part(matrix, range(start, start + width)) for start in starts]
        offset += in_block * width
    return Projection(tuple(parts), range(inputs))
