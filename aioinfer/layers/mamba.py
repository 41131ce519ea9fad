"""Mamba-2's mixer. Ranks split it by groups, whose heads share B, C and a norm."""

import torch
from torch import Tensor

from aioinfer.errors import ConfigError
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.linear import Linear, RowParallelLinear
from aioinfer.layers.recurrent import Recurrence, RecurrentSpec
from aioinfer.specs.parallel import Split


class Mamba2Mixer:
    def __init__(
        self, b: Builder, hidden_size: int, spec: RecurrentSpec, bias: bool, conv_bias: bool
    ) -> None:
        if (ranks := b.parallel.tp_size) > spec.key_heads:
            raise ConfigError(
                f"-tp {ranks} is more than the {spec.key_heads} groups of the model's Mamba "
                "layers. Lower it, and use -pp for the other GPUs."
            )
        heads = b.split_heads(spec.heads, spec.key_heads)
        keys = heads.kv.times(spec.key_dim)
        values = heads.queries.times(spec.value_dim)
        fields = [("in_proj", each) for each in (values, values, keys, keys, heads.queries)]
        stored = b.projection(fields, Split.whole(hidden_size))
        z, x, B, C, dt = stored.parts
        in_proj = stored._replace(parts=(C, B, x, z, dt))  # as queries, keys, values and gates
        self._in_proj = Linear(b, in_proj, b.bias(in_proj) if bias else None)
        self._sizes = [len(C.rows) + len(B.rows) + len(x.rows), len(z.rows), len(dt.rows)]

        # The convolution's channels are the projection's rows after z.
        channels = values.size + 2 * keys.size
        spans = (range(rows.start - values.size, rows.stop - values.size) for _, rows in (C, B, x))
        norm_weight = b.param("norm.weight", values, dtype=torch.float32)
        self._recurrence = Recurrence(
            b,
            spec,
            heads,
            stride=in_proj.rows,
            gate_stride=in_proj.rows,
            conv_parts=[("conv1d", Split(channels, span)) for span in spans],
            conv_bias=conv_bias,
            norm_weight=norm_weight.view(len(heads.kv.own), -1),
            delta_rule=False,
        )
        self._out_proj = RowParallelLinear(b, "out_proj", values, hidden_size, bias)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        qkv, gate, dt = self._in_proj(x, ctx).split(self._sizes, 1)
        return self._out_proj(self._recurrence(qkv, gate, dt, None, ctx), ctx)
