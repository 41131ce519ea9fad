"""Llama's decoder. Mistral and the Qwens differ from it only in their `ModelSpec`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.models.layers import (
    Attention,
    Embedding,
    GatedMLP,
    Head,
    Pass,
    RMSNorm,
    Workshop,
    rotation_table,
    whole_matrix,
)
from aioinfer.models.network import Network


class Block:
    def __init__(self, shop: Workshop, layer: int, rotations: Tensor) -> None:
        name = f"layers.{layer}"
        self._attention_norm = RMSNorm(shop, f"{name}.input_layernorm")
        self._attention = Attention(shop, f"{name}.self_attn", layer, rotations)
        self._mlp_norm = RMSNorm(shop, f"{name}.post_attention_layernorm")
        self._mlp = GatedMLP(shop, f"{name}.mlp")

    def __call__(
        self, x: Tensor, residual: Tensor | None, run: Pass, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The stream is `x + residual`. The next norm does that sum."""
        x, residual = self._attention_norm(x, residual)
        x, residual = self._mlp_norm(self._attention(x, run, cache), residual)
        return self._mlp(x, run), residual


class Llama(Network):
    def __init__(self, shop: Workshop, max_length: int) -> None:
        super().__init__(shop)
        shard = shop.shard
        rotations = rotation_table(shop, max_length)
        self._embed = Embedding(shop, "embed_tokens") if shard.place.is_first_stage else None
        self._norm = RMSNorm(shop, "norm") if shard.place.is_last_stage else None
        if shard.place.is_last_stage and shard.spec.head == "labels":
            self.classifier = whole_matrix(shop, "score")
        if shard.place.is_last_stage and shard.spec.head == "tokens":
            if shard.spec.tied_head:
                table = (self._embed or Embedding(shop, "embed_tokens")).table
            else:
                table = shop.weights.read("lm_head.weight", shard.vocab)
            self.head = Head(shop, table)  # the largest matrix, so it is packed beside the others
        self._blocks = [Block(shop, layer, rotations) for layer in shard.layers]

    def forward(
        self, batch: Batch, stream: Tensor, caches: Sequence[Tensor], on_layer: Callable[[], None]
    ) -> Tensor:
        x = stream if self._embed is None else self._embed(batch.tokens)
        residual = None
        run = self._plan(batch)
        for block, cache in zip(self._blocks, caches, strict=True):
            x, residual = block(x, residual, run, cache)
            on_layer()
        assert residual is not None
        return x + residual if self._norm is None else self._norm(x, residual)[0]
