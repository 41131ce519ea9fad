"""BERT's encoder. RoBERTa differs from it only in its `EncoderSpec`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.checkpoint.sharding import scaled
from aioinfer.checkpoint.spec import EncoderSpec
from aioinfer.messages import SECOND_SEGMENT
from aioinfer.models.layers import (
    Embedding,
    ForwardContext,
    Linear,
    PlainMLP,
    Workshop,
    layer_norm,
    whole_matrix,
)
from aioinfer.models.network import Network


class Inputs:
    def __init__(self, shop: Workshop, encoder: EncoderSpec) -> None:
        self._words = Embedding(shop, "embeddings.word_embeddings")
        positions = shop.weights.read("embeddings.position_embeddings.weight")
        self._positions = positions[encoder.first_position :]
        self._segments = shop.weights.read("embeddings.token_type_embeddings.weight")
        self._norm = layer_norm(shop, "embeddings.LayerNorm")

    def __call__(self, batch: Batch) -> Tensor:
        x = self._words(batch.tokens % SECOND_SEGMENT)
        x += F.embedding(batch.tokens // SECOND_SEGMENT, self._segments)
        return self._norm(x.add_(F.embedding(batch.positions, self._positions)))


class Block:
    def __init__(self, shop: Workshop, encoder: EncoderSpec, layer: int) -> None:
        shard, name = shop.shard, f"encoder.layer.{layer}"
        own, heads = f"{name}.attention.self", scaled(shard.heads, shard.spec.head_dim)
        self._query = Linear(shop, {f"{own}.query": heads})
        self._key_value = Linear(shop, {f"{own}.key": heads, f"{own}.value": heads})
        self._output = Linear(shop, {f"{name}.attention.output.dense": None}, inputs=heads)
        self._attention_norm = layer_norm(shop, f"{name}.attention.output.LayerNorm")
        self._mlp = PlainMLP(shop, f"{name}.intermediate.dense", f"{name}.output.dense")
        self._mlp_norm = layer_norm(shop, f"{name}.output.LayerNorm")
        self._spec = shard.spec.layers[layer]
        self._heads = (len(shard.heads), shard.spec.head_dim)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        queries = self._query(x, ctx).view(-1, *self._heads)
        keys_and_values = self._key_value(x, ctx).view(-1, 2, *self._heads)
        attended = ctx.attends[0](queries, keys_and_values, self._spec).flatten(1)
        x = self._attention_norm(self._output(attended, ctx).add_(x))
        return self._mlp_norm(self._mlp(x, ctx).add_(x))


class Bert(Network):
    """A step holds whole texts, so its own keys and values pose as a cache of one-token blocks."""

    def __init__(self, shop: Workshop, encoder: EncoderSpec, max_length: int) -> None:
        super().__init__(shop)
        parallel = shop.shard.parallel
        self._max_length = max_length
        self._inputs = Inputs(shop, encoder) if parallel.is_first_stage else None
        self._blocks = [Block(shop, encoder, layer) for layer in shop.shard.layers]
        if parallel.is_last_stage and shop.shard.spec.head == "labels":
            inner, outer = whole_matrix(shop, "pooler.dense"), whole_matrix(shop, "classifier")
            self.classifier = lambda x: outer(inner(x).tanh_())

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        [batch] = batches
        x = stream if self._inputs is None else self._inputs(batch)
        # Row n of this table is n, n + 1 and so on, for the text that starts at token n.
        numbers = torch.arange(len(x) + self._max_length, dtype=torch.int32, device=x.device)
        table = numbers.unfold(0, self._max_length, 1)
        ctx = self._context(
            [replace(batch, rows=batch.query_start_loc[:-1], block_table=table, block_size=1)],
            caches,
        )
        for block in self._blocks:
            x = block(x, ctx)
            on_layer()
        return x
