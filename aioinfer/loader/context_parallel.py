"""Finds the sizes of decode context parallelism (-dcp) that a model can use."""

from msgspec.structs import replace

from aioinfer.errors import ConfigError
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.compressed_attention import CompressedAttentionShape
from aioinfer.kernels.shapes.mla import LatentAttentionShape
from aioinfer.kernels.shapes.sparse_attention import SparseAttentionShape
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import manifest_of
from aioinfer.specs.parallel import ParallelState

_SIZES = (64, 32, 16, 8, 4, 2)


class ShardableCaches:
    """The model's attention layers whose caches could be sharded. A drafter's do not count."""

    def __init__(self, spec: ModelSpec) -> None:
        self._is_encoder = spec.encoder
        shapes = () if spec.encoder else manifest_of(replace(spec, drafter=None)).kernels
        self._is_compressed = any(isinstance(x, CompressedAttentionShape) for x in shapes)
        self._heads = {
            (shape.heads, 1 if isinstance(shape, LatentAttentionShape) else shape.kv_heads)
            for shape in shapes
            if isinstance(shape, AttentionShape | SparseAttentionShape | LatentAttentionShape)
        }
        """Each kind of layer's query heads and KV heads. A latent is one KV head."""

    def largest_dcp_size(self, tp_size: int) -> int:
        """The largest -dcp that shards some layer's cache, or else 1."""
        for size in _SIZES:
            parallel = ParallelState(tp_size=tp_size, dcp_size=size)
            if any(parallel.cache_shard(*heads).size > 1 for heads in self._heads):
                return size
        return 1

    def require(self, tp_size: int, dcp_size: int) -> None:
        """Refuse a -dcp that would shard nothing."""
        largest = self.largest_dcp_size(tp_size)
        if dcp_size > largest:
            cure = f"Use -dcp {largest}" if largest > 1 else "Leave out -dcp"
            raise ConfigError(
                f"-dcp {dcp_size} cannot be used: {self._obstacle(tp_size, dcp_size)}. {cure}."
            )

    def _obstacle(self, tp_size: int, dcp_size: int) -> str:
        if self._is_encoder:
            return "an encoder has no KV cache"
        if self._is_compressed:
            return "the kernels of this model's compressed attention need the whole cache on a rank"
        if not self._heads:
            return "the model has only recurrent layers, whose states no two ranks repeat"
        heads, kv_heads = min(self._heads, key=lambda each: each[::-1])
        if tp_size % (kv_heads * dcp_size):
            return (
                f"only ranks with the same KV head can share out its cache, so with {kv_heads} KV "
                f"heads -tp must be a multiple of {kv_heads * dcp_size}, and it is {tp_size}"
            )
        return (
            f"the ranks must have equally many query heads, and -tp {tp_size} does not divide the "
            f"model's {heads}"
        )
