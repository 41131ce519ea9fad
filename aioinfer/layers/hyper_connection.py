"""Hyper-connections, which take the place of a block's norm and residual add.

`kernels/hyper_connection.py` has the arithmetic. Every rank of a stage computes all of it.
"""

from functools import partial
from typing import Annotated, Any

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Meta, Struct
from torch import Tensor

from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights, Streams
from aioinfer.kernels.shapes.hyper_connection import HyperConnectionShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext


class _Settings(Struct):
    hc_mult: Annotated[int, Meta(ge=1, le=8)]
    hc_sinkhorn_iters: Annotated[int, Meta(ge=1, le=1000)]
    hc_eps: Annotated[float, Meta(gt=0)]
    rms_norm_eps: float


def read_hyper_connections(config: Any) -> HyperConnectionSpec:
    settings = msgspec.convert(config, _Settings, from_attributes=True)
    return HyperConnectionSpec(
        streams=settings.hc_mult,
        sinkhorn_iterations=settings.hc_sinkhorn_iters,
        eps=settings.hc_eps,
        norm_eps=settings.rms_norm_eps,
    )


class HyperConnection:
    """Adds the last block's output to the streams, and makes the next block's normalised input."""

    def __init__(
        self,
        b: Builder,
        name: str,
        norm: str,
        hidden: int,
        spec: HyperConnectionSpec,
        is_head: bool = False,
    ) -> None:
        """Reads `{name}_fn`, `{name}_base`, `{name}_scale` and `{norm}.weight`.

        No block follows the head, so a checkpoint stores only the head's `pre` gates.
        """
        count = spec.streams
        sizes = [count] if is_head else [count, count, count**2]
        stored = sum(sizes)
        missing = spec.gates - stored
        read = partial(b.read, dtype=torch.float32)

        def scale_per_gate(scale: Tensor) -> Tensor:
            parts = [each.expand(size) for each, size in zip(scale, sizes, strict=True)]
            return F.pad(torch.cat(parts), (0, missing))

        self._weights = HyperConnectionWeights(
            projection=b.derived(
                partial(F.pad, pad=(0, 0, 0, missing)), read(f"{name}_fn", stored, count * hidden)
            ),
            scale=b.derived(scale_per_gate, read(f"{name}_scale", len(sizes))),
            bias=b.derived(partial(F.pad, pad=(0, missing)), read(f"{name}_base", stored)),
            norm=b.param(f"{norm}.weight", hidden),
        )
        self._shape = HyperConnectionShape(size=hidden, spec=spec)
        b.uses(self._shape)

    def __call__(
        self, x: Tensor, residual: Streams | None, ctx: ForwardContext
    ) -> tuple[Tensor, Streams]:
        """With no residual, x is [tokens, streams * hidden], or embeddings for every stream."""
        shape = self._shape
        if residual is None:
            x = x.view(len(x), -1, shape.size).expand(-1, shape.spec.streams, -1).contiguous()
        return ctx.kernels[shape].hyper_connect(x, residual, self._weights, shape.spec)
