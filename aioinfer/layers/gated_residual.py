"""Qwen4's gated residual, which connects each block to several residual streams."""

from functools import partial

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.shapes.gated_residual import InjectAndNormShape, MixStreamsShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.norm import norm_weight
from aioinfer.layers.parameters import derive

_ROW_MULTIPLE = 16  # cuBLAS is slow if the rows of its output are not aligned


class StreamsSpec(Struct, frozen=True, kw_only=True):
    count: int
    size: int
    rank: int
    """The size of the projection that the gates come from."""
    norm_eps: float


class StreamNorm:
    """An RMSNorm of each stream of [tokens, streams, hidden], with weights of its own."""

    def __init__(self, b: Builder, spec: StreamsSpec) -> None:
        weight = norm_weight(b, spec.count * spec.size, offset=1.0)
        self._weight = b.derived(lambda x: x.view(spec.count, spec.size), weight)
        self._eps = spec.norm_eps
        self._shape = InjectAndNormShape(streams=spec.count, size=spec.size)
        b.uses(self._shape)

    def __call__(
        self, streams: Tensor, injection: Injection | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of the streams after the injection, and those streams."""
        return ctx.kernels[self._shape].inject_and_norm(streams, injection, self._weight, self._eps)


class GatedResidual:
    """Takes the place of a block's norm. Every rank of a stage computes all of it."""

    def __init__(self, b: Builder, spec: StreamsSpec, injects: bool = True) -> None:
        """The connection that `injects` nothing is the last one, which feeds the head."""
        width = spec.count * spec.size
        self._norm = StreamNorm(b / "hc_norm", spec)
        parts = [b.table("input_mix_weight_down.weight", spec.rank, width)]
        if injects:
            parts.append(b.table("block_inject_weight.weight", spec.count, width))
        outputs = spec.rank + spec.count * injects
        stride = outputs + -outputs % _ROW_MULTIPLE
        self._down = b.dense(derive(partial(_stacked, stride), *parts), stride, width)
        self._up = b.param("input_mix_weight_up.weight", width, spec.rank)
        self._rank = spec.rank
        self._outputs = outputs
        self._shape = MixStreamsShape(
            streams=spec.count, size=spec.size, rank=spec.rank, stride=stride
        )
        b.uses(self._shape)

    def __call__(
        self, streams: Tensor, injection: Injection | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the block's input, the updated streams, and the logits for its `Injection`."""
        normed, streams = self._norm(streams, injection, ctx)
        projected = self._down(normed.flatten(1))
        low_rank = projected[:, : self._rank]
        mixed = ctx.kernels[self._shape].mix_streams(normed, low_rank, self._up)
        return mixed, streams, projected[:, self._rank : self._outputs]


def _stacked(rows: int, *parts: Tensor) -> Tensor:
    """The parts' rows, and then zeros."""
    if parts[0].is_meta:  # arithmetic on `meta` would import torch's compiler
        return torch.empty((rows, parts[0].shape[1]), dtype=parts[0].dtype, device="meta")
    joined = torch.cat(parts)
    return F.pad(joined, (0, 0, 0, rows - len(joined)))
