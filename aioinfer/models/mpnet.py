"""MPNet: BERT with a learned bias on attention's scores, by the distance from query to key."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.models.bert import Bert, BertSpec, Names
from aioinfer.specs.parallel import Heads

_BUCKETS = 32
_MAX_DISTANCE = 128
_CHUNK = 256


def _buckets() -> Tensor:
    """T5's bucket for each offset up to ±_MAX_DISTANCE: exact when near, logarithmic when far."""
    offsets = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    exact = _BUCKETS // 4
    distances = offsets.abs()
    far = torch.log(distances.clamp(min=exact) / exact) / math.log(_MAX_DISTANCE / exact) * exact
    either_side = (distances.clamp(max=exact) + far.long()).clamp(max=2 * exact - 1)
    return torch.where(offsets > 0, either_side + _BUCKETS // 2, either_side)


class BiasedAttention:
    """The paged kernels take no bias, so torch attends, for a chunk of the step at a time.

    A chunk meets every key that one text could reach, and other texts' keys are masked. No shape
    then depends on the texts' lengths, so a CUDA graph can hold it.
    """

    def __init__(self, b: Builder, spec: BertSpec, heads: Heads) -> None:
        table = b.read("encoder.relative_attention_bias.weight", _BUCKETS, heads.queries)
        self._biases = b.derived(lambda x: x[_buckets()].T, table)  # [heads, offsets]
        self._head_dim = spec.head_dim
        self._reach = b.max_length - 1

    def __call__(self, qkv: Tensor, ctx: ForwardContext) -> Tensor:
        count = len(qkv)
        reach = min(self._reach, count - 1)
        starts = ctx.batches[0].query_start_loc
        bias, texts = ctx.once(BiasedAttention, lambda: self._plan(count, reach, starts))
        queries, keys, values = qkv.view(1, count, 3, -1, self._head_dim).permute(2, 0, 3, 1, 4)
        chunks = []
        for start in range(0, count, _CHUNK):
            own = slice(start, min(start + _CHUNK, count))
            seen = slice(max(start - reach, 0), min(own.stop + reach, count))
            columns = slice(seen.start - start + reach, seen.stop - start + reach)
            same_text = texts[own, None] == texts[seen]
            mask = torch.where(same_text, bias[None, :, : own.stop - start, columns], -math.inf)
            inputs = queries[:, :, own], keys[:, :, seen], values[:, :, seen]
            chunks.append(F.scaled_dot_product_attention(*inputs, mask)[0].transpose(0, 1))
        return torch.cat(chunks).flatten(1)

    def _plan(self, count: int, reach: int, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The bias [heads, queries, keys] that chunks share, and the text that each token is in."""
        size = min(_CHUNK, count)
        tokens = torch.arange(count + 2 * reach, dtype=starts.dtype, device=starts.device)
        offsets = tokens[: size + 2 * reach] - reach - tokens[:size, None]
        bias = self._biases[:, offsets.clamp(-_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE]
        return bias, torch.bucketize(tokens[:count], starts, right=True)


class MPNet(Bert):
    NAMES = Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        pooler="classifier.dense",
    )

    def attention(self, spec: BertSpec, b: Builder, heads: Heads) -> Module:
        return BiasedAttention(b, spec, heads)

    def describe(self, config: Any) -> BertSpec:
        return replace(super().describe(config), segments=0)

    def first_position(self, padding: int | None) -> int:
        return 2  # MPNet's padding id is always 1, whatever the config says.
