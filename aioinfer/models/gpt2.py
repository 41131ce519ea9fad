"""GPT-2's decoder, which is Llama's with older parts."""

import torch.nn.functional as F
from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.models.layers import PlainMLP, Workshop, layer_norm
from aioinfer.models.llama import MLP, Llama, Norm


class Gpt2(Llama):
    def __init__(self, shop: Workshop, max_length: int) -> None:
        super().__init__(shop, max_length)
        if shop.shard.parallel.is_first_stage:
            self._positions = shop.weights.read("embed_positions.weight")

    def _embed(self, words: Tensor, batch: Batch) -> Tensor:
        return words.add_(F.embedding(batch.positions, self._positions))

    def _norm(self, shop: Workshop, name: str) -> Norm:
        normalize = layer_norm(shop, name)

        def add_and_normalize(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            residual = x if residual is None else residual.add_(x)
            return normalize(residual), residual

        return add_and_normalize

    def _mlp(self, shop: Workshop, name: str, layer: int) -> MLP:
        return PlainMLP(shop, f"{name}.up_proj", f"{name}.down_proj")
