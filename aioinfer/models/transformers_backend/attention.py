"""What transformers' layers call in place of their own attention, and our paged side of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor, nn

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.shapes.attention import AttentionShape, RopeAndCacheShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.specs.cache import PagedSpec

IMPLEMENTATION = "aioinfer"
SINKS = ("s_aux", "sinks")  # the keywords under which models pass attention sinks


class AttentionCall(Struct, frozen=True, kw_only=True):
    """One attention call of a forward pass. Each gets a cache, even a layer's second call."""

    heads: int
    kv_heads: int
    head_dim: int
    """The larger of a key's size and a value's. The other is padded with zeros."""
    spec: AttentionSpec
    chunk: int | None = None
    """A query sees only the keys in its own run of so many positions."""
    sinks: bool = False


@dataclass(frozen=True, slots=True)
class Mask:
    """What a layer is given for a mask: the rule, and not its values."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Takes the indices of the sequence, the head, the query and the key."""
    local_size: int | None


@dataclass(frozen=True, slots=True)
class Arguments:
    module: nn.Module
    query: Tensor  # [1, heads, tokens, size], as are the next two
    key: Tensor
    value: Tensor
    mask: object
    options: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return next((x for x in map(self.options.get, SINKS) if x is not None), None)


Handler = Callable[[Arguments], Tensor]
"""Computes one attention call, and returns [1, tokens, heads, size]."""

# Not every model hands its keyword arguments down to its layers, so the handler cannot be one.
_handler: ContextVar[Handler] = ContextVar("attention")


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    return _handler.get()(Arguments(module, query, key, value, attention_mask, options)), None


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


class PagedAttention:
    def __init__(self, b: Builder, call: AttentionCall) -> None:
        self.call = call
        reach = call.spec.window or call.chunk
        self._cache = b.cache(PagedSpec((2, call.kv_heads, call.head_dim), b.cache_dtype, reach))
        sizes: dict[str, Any] = {
            "heads": call.heads,
            "kv_heads": call.kv_heads,
            "head_dim": call.head_dim,
        }
        self._shape = AttentionShape(**sizes, spec=call.spec, sinks=call.sinks)
        self._rope_shape = RopeAndCacheShape(**sizes, rotary_dim=0)
        b.uses(self._shape, self._rope_shape)

    def __call__(
        self, given: Arguments, ctx: ForwardContext, chunked: dict[object, Attend]
    ) -> Tensor:
        """`chunked` keeps a step's plans for the layers that follow."""
        call = self.call
        own = ctx.caches[self._cache]
        [cache] = own.tensors
        batch = ctx.batches[own.group]
        parts = (x[0].transpose(0, 1) for x in (given.query, given.key, given.value))
        qkv = torch.cat([F.pad(x, (0, call.head_dim - x.shape[2])) for x in parts], 1)
        queries = ctx.kernels[self._rope_shape].rope_and_cache(
            qkv.to(given.value.dtype), batch, None, cache, None, 0.0
        )
        if call.chunk is None:
            attend = ctx.attend(self._shape, own.group)
        else:
            backend = ctx.kernels[self._shape].plan_attention
            if (key := (backend, own.group, call.chunk)) not in chunked:
                chunked[key] = backend(_by_chunk(batch, call.chunk))
            attend = chunked[key]
        sinks = None if given.sinks is None else given.sinks.float()
        return attend(queries, cache, call.spec, sinks)[
            None, ..., : given.value.shape[3]
        ].contiguous()


def _by_chunk(batch: Batch, chunk: int) -> Batch:
    """Each chunk that the step adds tokens to poses as a sequence that starts with that chunk."""
    rows, starts, lengths = (
        x.tolist() for x in (batch.rows, batch.query_start_loc, batch.seq_lens)
    )
    pieces = []  # row, the chunk's first position, new tokens, length
    for row, (start, end), length in zip(rows, pairwise(starts), lengths, strict=True):
        computed = length - (end - start)
        for first in range(computed - computed % chunk, length, chunk) if end > start else ():
            last = min(first + chunk, length)
            pieces.append((row, first, last - max(first, computed), last - first))
    if not pieces:
        return batch
    owners, firsts, counts, seq_lens = zip(*pieces, strict=True)
    ints = batch.rows.new_tensor
    table = batch.block_table
    size = gcd(chunk, batch.block_size)  # so that every chunk starts a block
    positions = ints(firsts)[:, None] + ints(range(0, max(seq_lens), size))
    columns = (positions // batch.block_size).clamp_(max=table.shape[1] - 1)
    blocks = table[ints(owners)[:, None], columns] * (batch.block_size // size)
    return replace(
        batch,
        rows=ints(range(len(pieces))),
        query_start_loc=ints([0, *accumulate(counts)]),
        seq_lens=ints(seq_lens),
        block_table=blocks + positions % batch.block_size // size,
        block_size=size,
    )
