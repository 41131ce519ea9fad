"""What decoders with hyper-connections share: their layer, and how their streams cross stages."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from aioinfer.kernels.hyper_connection import Streams
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.hyper_connection import HyperConnection
from aioinfer.models.decoder import Decoder
from aioinfer.models.network import ModelSpec

HyperStream = tuple[Tensor, Streams | None]
"""A block's output and the streams that await it. A stage starts with the streams and None."""


@dataclass(frozen=True, slots=True)
class HyperLayer:
    before_attention: HyperConnection
    attention: Module
    before_mlp: HyperConnection
    mlp: Module

    def __call__(self, x: Tensor, residual: Streams | None, ctx: ForwardContext) -> HyperStream:
        x, residual = self.before_attention(x, residual, ctx)
        x, residual = self.before_mlp(self.attention(x, ctx), residual, ctx)
        return self.mlp(x, ctx), residual


class HyperDecoder(Decoder[Tensor, Streams | None]):
    """A family adds `finish`, which collapses the streams into the final hidden state."""

    def __init__(
        self,
        b: Builder,
        spec: ModelSpec,
        depth: int,
        layer: Callable[[Builder, int], HyperLayer],
        streams: int,
    ) -> None:
        super().__init__(b, spec, depth, layer)
        self.stream_size = streams * spec.hidden_size

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> HyperStream:
        return embeddings, None

    def send(self, stream: HyperStream, ctx: ForwardContext) -> Tensor:
        return self.streams(stream).flatten(1)

    def receive(self, sent: Tensor, ctx: ForwardContext) -> HyperStream:
        return sent[:, : self.stream_size], None

    def aux_hidden_state(self, stream: HyperStream, ctx: ForwardContext) -> Tensor:
        return self.streams(stream).mean(1)

    def streams(self, stream: HyperStream) -> Tensor:
        """The streams after the last block, as [tokens, streams, hidden]."""
        x, residual = stream
        return x.unflatten(1, (-1, self.spec.hidden_size)) if residual is None else residual.plus(x)
