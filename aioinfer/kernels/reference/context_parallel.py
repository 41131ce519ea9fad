"""Merges what the ranks found in their shards of a cache: attention, and the indexer's top k."""

import math

import torch
from torch import Tensor


def merge_attention(outputs: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    logits = lse * math.log(2)
    total = logits.logsumexp(0)
    if sinks is not None:
        total = torch.logaddexp(total, sinks)
    parts = outputs.float().masked_fill(lse.isneginf()[..., None], 0)
    return (parts * (logits - total).exp()[..., None]).sum(0).to(outputs.dtype)


def merge_candidates(candidates: Tensor) -> Tensor:
    by_token = candidates.transpose(0, 1).flatten(1)
    best = by_token.topk(candidates.shape[2], sorted=False).indices
    return by_token.gather(1, best.sort().values).int()
