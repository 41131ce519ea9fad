"""A cache that keeps one pooled entry for each run of a few tokens."""

from torch import Tensor

from aioinfer.errors import UnsupportedError
from aioinfer.kernels.batch import LayerCache
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.shapes.compression import CompressShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.specs.cache import PagedSpec
from aioinfer.specs.parallel import UNSHARDED, Shard


class Compressor:
    """Serves DeepSeek V4's compressed KV, and the pooled keys of sparse attention's indexers."""

    def __init__(
        self,
        b: Builder,
        pooling: Pooling,
        weights: CompressorWeights,
        indexer: bool,
        shard: Shard = UNSHARDED,
    ) -> None:
        """An `indexer`'s entries have the activations' type, even with an 8-bit KV cache.

        Only the entries are sharded. Any rank may have to pool the tail's tokens.
        """
        ratio = pooling.tokens_per_entry
        if ratio.bit_count() != 1:
            raise UnsupportedError(f"keys are pooled {ratio} at a time, which is no power of two")
        dtype = b.dtype_name if indexer else b.cache_dtype
        self._cache = b.cache(
            PagedSpec((pooling.size,), dtype, tokens_per_entry=ratio, shard=shard)
        )
        self._tail = b.cache(PagedSpec((pooling.width,), b.dtype_name, window=pooling.span))
        self._pooling = pooling
        self._weights = weights
        self._shape = CompressShape(pooling=pooling, indexer=indexer)
        b.uses(self._shape)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> LayerCache:
        """Take the tokens' inputs [tokens, pooling.width], and return the up-to-date cache."""
        own = ctx.caches[self._cache]
        tail = ctx.caches[self._tail]
        ctx.kernels[self._shape].compress_and_cache(
            x, self._pooling, self._weights,
            ctx.batches[tail.group], tail.tensors[0], ctx.batches[own.group], own.tensors[0],
        )  # fmt: skip
        return own
