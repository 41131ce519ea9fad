"""Drafters of a layer or so, which continue their target's hidden states."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.norm import Norm
from aioinfer.models.decoder import Decoder, Layer
from aioinfer.models.network import ModelSpec, Network


class DraftHead(Network):
    """At position p, a head reads the hidden state of p and token p + 1, and predicts p + 2.

    The hidden state is `features` of the target's output. For positions that the target has not
    reached, it is the head's own last output.
    """

    _embed_tokens: VocabParallelEmbedding | None = None

    def borrow(self, target: "Decoder[*tuple[Any, ...]]", b: Builder) -> None:
        """Use the target's embedding and head where the drafter has none. `b` is the target's."""
        self._embed_tokens = self._embed_tokens or target.embed_tokens(b)
        self.head = self.head or target.head

    def features(self, stream: Tensor, ctx: ForwardContext) -> Tensor:
        """The drafter's input, computed from the output of the target's last stage."""
        return stream[:, : self.spec.hidden_size].clone(memory_format=torch.contiguous_format)

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        assert self._embed_tokens is not None
        return self.extend(
            stream, self._embed_tokens(batches[0].tokens), self.context(batches, caches)
        )

    @abstractmethod
    def extend(self, hidden: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor: ...


class MtpNames(NamedTuple):
    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    last_norm: str = "shared_head.norm"


class MultiTokenPredictor(DraftHead):
    """DeepSeek V3's MTP module. A checkpoint's first one makes every draft."""

    def __init__(
        self,
        b: Builder,
        spec: ModelSpec,
        names: MtpNames,
        layer: Layer,
        norm: Callable[[Builder], Norm],
    ) -> None:
        super().__init__(b, spec)
        size = spec.hidden_size
        self._embedding_norm = norm(b / names.embedding_norm)
        self._hidden_norm = norm(b / names.hidden_norm)
        self._projection = ColumnParallelLinear(b, 2 * size, (names.projection, size))
        self._layer = layer
        self._last_norm = norm(b / names.last_norm)

    def extend(self, hidden: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        embeddings, _ = self._embedding_norm(embeddings, None, ctx)
        hidden, _ = self._hidden_norm(hidden, None, ctx)
        x, residual = self._layer(
            self._projection(torch.cat([embeddings, hidden], 1), ctx), None, ctx
        )
        return self._last_norm(x, residual, ctx)[0]
