"""Long prefills through the optional package flash-attn-4. Untried on a GPU.

FlashAttention takes its lengths on the device, so a CUDA graph can hold it. It computes the
sequences that have many new tokens in a step. The Triton kernel computes the decodes and the short
prefills, since it splits their long contexts over the whole card.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.attention import flash_attn_version
from aioinfer.kernels import Attend
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.triton.attention import PagedAttention
from aioinfer.kernels.triton.tiling import Gpu, Tiling

MIN_NEW_TOKENS = 256
"""FlashAttention takes a sequence with this many new tokens. Fewer would not fill the card."""

# If a page is as long as FlashAttention's tile, the whole page is read, even past the sequence's
# end. Slots there may hold NaN, which a weight of zero does not hide. Shorter pages are read key by
# key, so larger blocks are presented as several pages.
_MAX_PAGE_SIZE = 16


def supports(shape: AttentionShape, gpu: Gpu, dtype: torch.dtype, cache_dtype: torch.dtype) -> bool:
    """A sliding window is refused: FlashAttention would read the freed blocks before it.

    So is a shard of a cache, whose keys' positions FlashAttention's causal mask would misjudge.
    """
    max_head_dim = {9: 256, 10: 128}.get(gpu.capability // 10, 0)
    return (
        shape.spec.causal
        and shape.shards == 1
        and shape.spec.window is None
        and dtype == cache_dtype != torch.float32
        and shape.head_dim % 8 == 0
        and (shape.head_dim <= max_head_dim or (max_head_dim > 0 and shape.head_dim == 256))
        and flash_attn_version() is not None
    )


def plan_attention(batch: Batch, tiling: Tiling | None) -> Attend:
    """`tiling` applies to the sequences that the Triton kernel computes."""
    return _Plan(batch, tiling)


class _Plan:
    def __init__(self, batch: Batch, tiling: Tiling | None) -> None:
        self._batch = batch
        self._tiling = tiling
        self._triton_for_all = PagedAttention(batch, tiling)
        self._page_size = min(batch.block_size, _MAX_PAGE_SIZE)

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        assert lse is None
        kv_heads, head_dim = cache.shape[2:]
        if len(queries) < MIN_NEW_TOKENS or not spec.causal or spec.window is not None:
            return self._triton_for_all.run(queries, cache, spec, sinks, kv_heads, head_dim)
        keys, values = cache.view(-1, self._page_size, 2, kv_heads, head_dim).unbind(2)
        output, _ = _load()(
            queries.contiguous(),
            keys,
            values,
            cu_seqlens_q=self._batch.query_start_loc,
            seqused_q=self._long_counts,
            seqused_k=self._batch.seq_lens,
            page_table=self._page_table,
            softmax_scale=spec.scale,
            causal=True,
            learnable_sink=sinks,
            softcap=spec.soft_cap or 0.0,
        )
        return self._triton_for_rest.run(
            queries, cache, spec, sinks, kv_heads, head_dim, output=output
        )

    @cached_property
    def _long_counts(self) -> Tensor:
        """Each sequence's new tokens, or 0 for a sequence that the Triton kernel computes."""
        counts = self._batch.query_start_loc.diff()
        return counts.masked_fill_(counts < MIN_NEW_TOKENS, 0)

    @cached_property
    def _triton_for_rest(self) -> PagedAttention:
        """The Triton kernel for the other sequences. It skips those whose length is set to 0."""
        lengths = self._batch.seq_lens.masked_fill(self._long_counts > 0, 0)
        return PagedAttention(replace(self._batch, seq_lens=lengths), self._tiling)

    @cached_property
    def _page_table(self) -> Tensor:
        """FlashAttention's table, [sequences, pages]. Our block table is indexed by row instead."""
        blocks = self._batch.block_table[self._batch.rows]
        pages_per_block = self._batch.block_size // self._page_size
        if pages_per_block == 1:
            return blocks
        within = torch.arange(pages_per_block, dtype=blocks.dtype, device=blocks.device)
        return torch.add(within, blocks[..., None], alpha=pages_per_block).flatten(1)


def _load() -> Callable[..., Any]:
    """Import FlashAttention, with a folder for its compile cache, which is off by default."""
    from triton import knobs

    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", f"{knobs.cache.dir}/flash-attn")
    from flash_attn.cute import flash_attn_varlen_func

    function: Callable[..., Any] = flash_attn_varlen_func
    return function
