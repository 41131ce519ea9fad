"""The kinds of drafters that read their target's hidden states, and the MTP module."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from msgspec import Meta
from torch import Tensor

from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.norm import Norm
from aioinfer.models.decoder import Decoder, Layer
from aioinfer.models.network import ModelSpec, Network

Target: TypeAlias = "Decoder[*tuple[Any, ...]]"
AuxLayers = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1, max_length=16)]
"""The target's layers whose hidden states a drafter reads, as its config lists them."""

Sample = Callable[[Tensor, int], Tensor]
"""Takes logits [sequences, drafts, vocabulary] and the index of their first draft. Stores the
sampled drafts, and returns them as [sequences * drafts]."""


class AttachedDrafter(Network):
    """A drafter that was trained for one target, and shares some of its weights."""

    _embed_tokens: VocabParallelEmbedding | None = None

    def borrow(self, target: Target, b: Builder) -> None:
        """Use the target's embedding and head where the drafter has none. `b` is the target's."""
        self._embed_tokens = self._embed_tokens or target.embed_tokens(b)
        self.head = self.head or target.head

    def context_without_batch(self) -> ForwardContext:
        """A context for the norms and projections that follow the forward pass."""
        return ForwardContext(self.kernels, (), (), None, {})


class BlockDraftModel(AttachedDrafter):
    """`forward` takes a block for each sequence: its last known token, and then mask tokens."""

    def __init__(self, b: Builder, spec: ModelSpec, block_size: int, mask_token_id: int) -> None:
        super().__init__(b, spec)
        self.block_size = block_size
        self.mask_token_id = mask_token_id

    @abstractmethod
    def store_context(self, output: Tensor, ctx: ForwardContext) -> None:
        """Cache keys and values for the tokens of the target's step, given its `output`."""

    @abstractmethod
    def sample_block(
        self, hidden: Tensor, anchors: Tensor, num_drafts: int, sample: Sample
    ) -> None:
        """`hidden` is [sequences, block, size], from `forward`. `anchors` began the blocks."""


class SharedKVModel(AttachedDrafter):
    """A drafter that attends to its target's KV cache, and has none of its own.

    `forward` takes one token for each sequence. `stream` is the target's last hidden state, which
    `forward` overwrites with a guess at the next one. The batches' slots count from 0, and are for
    a scratch cache.
    """


class DraftHead(AttachedDrafter):
    """At position p, a head reads the hidden state of p and token p + 1, and predicts p + 2.

    The hidden state is `features` of the target's output. For positions that the target has not
    reached, it is the head's own last output.
    """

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
