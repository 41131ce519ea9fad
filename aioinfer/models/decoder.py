"""What all decoders share: the embedding, the layers of a pipeline stage, and the head.

The stream is the tuple of values that passes from layer to layer. Each layer takes them as its
arguments, and returns them. A family chooses what they are: `x` and `residual` for most, several
residual streams for some, and any value that a layer leaves for later ones.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVarTuple

import torch
from torch import Tensor

from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.quantized import Weight
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from aioinfer.layers.linear import replicated
from aioinfer.layers.norm import Norm
from aioinfer.layers.parameters import Recipe
from aioinfer.layers.vision_encoder import VisionEncoder
from aioinfer.models.network import ModelSpec, Network

_HEAD_WEIGHT = "lm_head.weight"

Stream = TypeVarTuple("Stream")
Shared = TypeVarTuple("Shared")

Layer = Callable[[Tensor, Tensor | None, ForwardContext], tuple[Tensor, Tensor]]
"""A decoder layer. The hidden state is `x + residual`, and the next norm adds the two."""


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    input_norm: Norm
    attention: Module
    mlp_norm: Norm
    mlp: Module

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_norm(x, residual, ctx)
        x, residual = self.mlp_norm(self.attention(x, ctx), residual, ctx)
        return self.mlp(x, ctx), residual


class Decoder(Network, Generic[*Stream]):
    """A decoder over any stream. A family says how the stream starts, crosses stages and ends."""

    EMBEDDING = "embed_tokens"
    LAYERS = "layers"

    def __init__(
        self,
        b: Builder,
        spec: ModelSpec,
        depth: int,
        layer: Callable[[Builder, int], Callable[[*Stream, ForwardContext], tuple[*Stream]]],
        embedding_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        """`layer` builds the layer with a given index."""
        super().__init__(b, spec)
        parallel = b.parallel
        self._embed_tokens: VocabParallelEmbedding | None = None
        if parallel.is_first_stage:
            self._embed_tokens = self._embedding(b)
        # A stored head overrules a config that ties it, as in transformers.
        if spec.tied_head and not b.has(_HEAD_WEIGHT):
            self.tied_names = {_HEAD_WEIGHT: f"{self.EMBEDDING}.weight"}
        # The scale is rounded to the activations' type, as it was in training.
        self._scale = torch.tensor(embedding_scale, dtype=b.dtype).item()
        if parallel.is_last_stage and spec.head == "labels":
            self.classifier = replicated(b / "score", spec.hidden_size, spec.labels)
        if parallel.is_last_stage and spec.head == "tokens":
            weight = self._head_weight(b)
            head = ParallelLMHead(b, weight, spec.vocab_size, spec.hidden_size, logit_cap)
            self.lm_head = head
            self.head = lambda hidden: head(hidden, self.kernels)
        self.layers = [layer(b / self.LAYERS / n, n) for n in parallel.own_layers(depth)]
        if spec.vision is not None and parallel.is_first_stage:
            self.vision_encoder = VisionEncoder(b, spec.vision)
        self._aux_layers = spec.drafter.aux_layers if spec.drafter else ()
        self.output_size += len(self._aux_layers) * spec.hidden_size

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        ctx = self.context(batches, caches)
        if self.parallel.is_first_stage:
            values = self.start(self.from_tokens(ctx), ctx)
        else:
            values = self.receive(stream, ctx)
        aux_hidden_states = []
        for index, layer in enumerate(self.layers):
            if index in self._aux_layers:
                aux_hidden_states.append(self.aux_hidden_state(values, ctx))
            values = layer(*values, ctx)
            on_layer()
        if not self.parallel.is_last_stage:
            return self.send(values, ctx)
        if len(self.layers) in self._aux_layers:  # the last layer's output, before the final norm
            aux_hidden_states.append(self.aux_hidden_state(values, ctx))
        output = self.finish(values, ctx)
        return torch.cat([output, *aux_hidden_states], 1) if aux_hidden_states else output

    @abstractmethod
    def start(self, embeddings: Tensor, ctx: ForwardContext) -> tuple[*Stream]:
        """The first layer's stream."""

    @abstractmethod
    def send(self, stream: tuple[*Stream], ctx: ForwardContext) -> Tensor:
        """The stream as [tokens, stream_size] for the next stage. Fewer columns are allowed."""

    @abstractmethod
    def receive(self, sent: Tensor, ctx: ForwardContext) -> tuple[*Stream]:
        """The stream that the previous stage's `send` packed."""

    @abstractmethod
    def finish(self, stream: tuple[*Stream], ctx: ForwardContext) -> Tensor:
        """The final hidden states. A family that appends more for MTP adds to `output_size`."""

    @abstractmethod
    def aux_hidden_state(self, stream: tuple[*Stream], ctx: ForwardContext) -> Tensor:
        """A layer's input as a drafter reads it: [tokens, hidden_size], in memory of its own."""

    def from_tokens(self, ctx: ForwardContext) -> Tensor:
        assert self._embed_tokens is not None
        embeddings = self._embed_tokens(ctx.batches[0].tokens)
        media = ctx.batches[0].media
        embeddings = embeddings if self._scale == 1 else embeddings.mul_(self._scale)
        if media is None or media.features is None:
            return embeddings
        return torch.where(media.is_media, media.features[:, : embeddings.shape[1]], embeddings)

    def embed_tokens(self, b: Builder) -> VocabParallelEmbedding:
        """The token embedding, for a drafter. A stage after the first loads a copy."""
        return self._embed_tokens or self._embedding(b)

    def _embedding(self, b: Builder) -> VocabParallelEmbedding:
        return VocabParallelEmbedding(
            b / self.EMBEDDING, self.spec.vocab_size, self.spec.hidden_size
        )

    def _head_weight(self, b: Builder) -> Recipe[Weight]:
        vocabulary = b.parallel.split_vocabulary(self.spec.vocab_size)
        if not self.tied_names:
            return b.head(vocabulary, self.spec.hidden_size)
        if self._embed_tokens is None:  # on a stage after the first
            return b.table(self.tied_names[_HEAD_WEIGHT], vocabulary, self.spec.hidden_size)
        return self._embed_tokens.tied


class ResidualDecoder(Decoder[Tensor, Tensor | None, *Shared]):
    """A decoder whose stream is `x` and `residual`, and then the values that its layers share."""

    NORM = "norm"

    def __init__(
        self,
        b: Builder,
        spec: ModelSpec,
        depth: int,
        layer: Callable[
            [Builder, int],
            Callable[
                [Tensor, Tensor | None, *Shared, ForwardContext],
                tuple[Tensor, Tensor | None, *Shared],
            ],
        ],
        norm: Callable[[Builder], Norm],
        embedding_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        """`norm` builds the final norm."""
        super().__init__(b, spec, depth, layer, embedding_scale, logit_cap)
        self._norm = norm(b / self.NORM) if b.parallel.is_last_stage else None

    def finish(self, stream: tuple[Tensor, Tensor | None, *Shared], ctx: ForwardContext) -> Tensor:
        assert self._norm is not None
        return self._norm(stream[0], stream[1], ctx)[0]

    def aux_hidden_state(
        self, stream: tuple[Tensor, Tensor | None, *Shared], ctx: ForwardContext
    ) -> Tensor:
        return self.hidden_state(stream[0], stream[1])

    @staticmethod
    def hidden_state(x: Tensor, residual: Tensor | None) -> Tensor:
        """`x + residual`, in memory of its own."""
        return x.clone() if residual is None else x + residual


class DecoderModel(ResidualDecoder[*tuple[()]]):
    """A decoder whose layers share nothing."""

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        return embeddings, None

    def send(self, stream: tuple[Tensor, Tensor | None], ctx: ForwardContext) -> Tensor:
        return self.hidden_state(*stream)

    def receive(self, sent: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        return sent, None
