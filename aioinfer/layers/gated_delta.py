"""Linear attention by the delta rule: Qwen's Gated DeltaNet, and Kimi Delta Attention (KDA).

Ranks split both by heads.
"""

import torch
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import (
    ColumnParallelLinear,
    Linear,
    QKVParallelLinear,
    RowParallelLinear,
)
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
        conv_parts = [("conv1d", Split(matrix.outputs, rows)) for matrix, rows in qkvz.parts[:3]]
        if grouped_by_key_head:
            widths = [spec.key_dim] * 2, [spec.value_dim] * 2
            qkvz = _ungrouped(b.name("in_proj_qkvz"), hidden_size, heads, *widths)
            ba = _ungrouped(b.name("in_proj_ba"), hidden_size, heads, [], [1, 1])

        # Two products, because quantized checkpoints leave the small `ba` unquantized.
        self._qkvz = Linear(b, qkvz, None)
        self._ba = Linear(b, ba, None)
        self._sizes = [qkvz.rows - len(values.own), len(values.own)]
        self._recurrence = Recurrence(
            b,
            spec,
            heads,
            stride=qkvz.rows,
            gate_stride=qkvz.rows,
            conv_parts=conv_parts,
            conv_bias=False,
            norm_weight=_norm_weight(b / "norm", spec, heads),
            delta_rule=True,
        )
        self._out_proj = RowParallelLinear(b, "out_proj", values, hidden_size)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        beta, dt = self._ba(x, ctx).chunk(2, 1)
        qkv, gate = self._qkvz(x, ctx).split(self._sizes, 1)
        return self._out_proj(self._recurrence(qkv, gate, dt, beta, ctx), ctx)


class KimiDeltaAttention:
    """Two projections of low rank give each channel its decay (`f`) and its output gate (`g`)."""

    def __init__(self, b: Builder, hidden_size: int, spec: RecurrentSpec) -> None:
        heads = b.split_heads(spec.heads, spec.heads)
        head_dim = spec.key_dim
        channels = heads.queries.times(head_dim)
        self._qkv_proj = QKVParallelLinear(b, hidden_size, heads, head_dim)
        small = ("f_a_proj", head_dim), ("g_a_proj", head_dim), ("b_proj", heads.queries)
        self._fgb_proj = ColumnParallelLinear(b, hidden_size, *small)
        self._sizes = [head_dim, head_dim, len(heads.queries.own)]
        self._f_b_proj = ColumnParallelLinear(b, head_dim, ("f_b_proj", channels))
        self._g_b_proj = ColumnParallelLinear(b, head_dim, ("g_b_proj", channels))
        self._recurrence = Recurrence(
            b,
            spec,
            heads,
            stride=3 * len(channels.own),
            gate_stride=len(channels.own),
            conv_parts=[(f"{part}_conv1d", channels) for part in "qkv"],
            conv_bias=False,
            norm_weight=_norm_weight(b / "o_norm", spec, heads),
            delta_rule=True,
        )
        self._o_proj = RowParallelLinear(b, "o_proj", channels, hidden_size)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        f, g, beta = self._fgb_proj(x, ctx).split(self._sizes, 1)
        dt = self._f_b_proj(f, ctx)
        gate = self._g_b_proj(g, ctx)
        return self._o_proj(self._recurrence(self._qkv_proj(x, ctx), gate, dt, beta, ctx), ctx)


def _norm_weight(b: Builder, spec: RecurrentSpec, heads: Heads) -> Tensor:
    """The one stored weight, repeated for each of the rank's heads."""
    weight = b.read("weight", spec.value_dim, dtype=torch.float32)
    return b.derived(lambda x: x.repeat(len(heads.queries.own), 1), weight)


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
