"""Low-rank adapters, by matrix products over the tokens of each slot."""

import torch
from torch import Tensor

from aioinfer.batch import LowRank
from aioinfer.kernels import Adapt


def plan_adapters(slots: Tensor, ranks: Tensor) -> Adapt:
    used = [slot for slot in slots.unique().tolist() if slot >= 0]
    groups = [(slot, int(ranks[slot]), torch.nonzero(slots == slot)[:, 0]) for slot in used]

    def adapt(y: Tensor, x: Tensor, weights: LowRank) -> None:
        for slot, rank, tokens in groups:
            own = x[tokens]
            downs = weights.down[slot, :rank].unbind(1)
            ups = weights.up[slot, :rank].split(list(weights.parts), 1)
            gains = [own @ down.T @ up for down, up in zip(downs, ups, strict=True)]
            y.index_add_(0, tokens, torch.cat(gains, 1))

    return adapt
