"""Llama's decoder. The families that are rows of data differ from it only in their `ModelSpec`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.models.experts import Experts
from aioinfer.models.layers import (
    Attention,
    Embedding,
    ForwardContext,
    GatedMLP,
    Head,
    RMSNorm,
    Workshop,
    rotation_table,
    whole_matrix,
)
from aioinfer.models.network import Network

Norm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From x and a residual, to the norm of their sum and that sum."""
MLP = Callable[[Tensor, ForwardContext], Tensor]


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MLP
    after_attention: Norm | None = None
    after_mlp: Norm | None = None

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """The stream is `x + residual`. The next norm does that sum."""
        x, residual = self.attention_norm(x, residual)
        x = self.attention(x, ctx)
        if self.after_attention is not None:
            x, _ = self.after_attention(x, None)
        x, residual = self.mlp_norm(x, residual)
        x = self.mlp(x, ctx)
        if self.after_mlp is not None:
            x, _ = self.after_mlp(x, None)
        return x, residual


class Llama(Network):
    def __init__(self, shop: Workshop, max_length: int) -> None:
        super().__init__(shop)
        spec, parallel = shop.shard.spec, shop.shard.parallel
        cos_sin_cache = [
            rotation_table(rope, max_length, shop.weights.device) for rope in spec.ropes
        ]
        self._words = Embedding(shop, "embed_tokens") if parallel.is_first_stage else None
        # Rounded, as in training.
        self._scale = torch.tensor([spec.embedding_scale], dtype=self.dtype).tolist()[0]
        self._final_norm = self._norm(shop, "norm") if parallel.is_last_stage else None
        if parallel.is_last_stage and spec.head == "labels":
            self.classifier = whole_matrix(shop, "score")
        if parallel.is_last_stage and spec.head == "tokens":
            if spec.tied_head:
                table = (self._words or Embedding(shop, "embed_tokens")).table
            else:
                table = shop.weights.read("lm_head.weight", shop.shard.vocab)
            self.head = Head(shop, table)  # the largest matrix, so it is packed beside the others
        self._blocks = [self._block(shop, layer, cos_sin_cache) for layer in shop.shard.layers]

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        batch = batches[0]
        x = stream if self._words is None else self._embed(self._words(batch.tokens), batch)
        residual = None
        ctx = self._context(batches, caches)
        for block in self._blocks:
            x, residual = block(x, residual, ctx)
            on_layer()
        assert residual is not None
        return x + residual if self._final_norm is None else self._final_norm(x, residual)[0]

    def _embed(self, words: Tensor, batch: Batch) -> Tensor:
        return words if self._scale == 1 else words.mul_(self._scale)

    def _block(self, shop: Workshop, layer: int, cos_sin_cache: Sequence[Tensor]) -> Block:
        def norm(place: str) -> Norm:
            return self._norm(shop, f"layers.{layer}.{place}_layernorm")

        attention = Attention(shop, f"layers.{layer}.self_attn", layer, cos_sin_cache)
        mlp = self._mlp(shop, f"layers.{layer}.mlp", layer)
        if not shop.shard.spec.sandwich_norms:
            return Block(norm("input"), attention, norm("post_attention"), mlp)
        after = norm("post_attention"), norm("post_feedforward")
        return Block(norm("input"), attention, norm("pre_feedforward"), mlp, *after)

    def _norm(self, shop: Workshop, name: str) -> Norm:
        return RMSNorm(shop, name)

    def _mlp(self, shop: Workshop, name: str, layer: int) -> MLP:
        if (experts := shop.shard.spec.experts) and layer in experts.layers:
            return Experts(shop, name, experts)
        return GatedMLP(shop, name, shop.shard.mlp)
