"""The argument types of DeepSeek V4's attention, over a sliding window and compressed entries.

One vector is both the key and the value of all heads. RoPE turns its last values, so attention's
result is turned back by the query's position, which leaves only relative positions in it.
"""

from typing import NamedTuple

from torch import Tensor

from aioinfer.kernels.batch import Batch


class SharedKVWeights(NamedTuple):
    kv_norm: Tensor  # float32 [head_dim]
    sinks: Tensor  # float32 [heads]
    cos_sin_cache: Tensor  # float32 [positions, 2, pairs]
    norm_eps: float
    """For `kv_norm`, and for an RMSNorm of each query head, which has no weight."""


class Window(NamedTuple):
    """The cache of the latest tokens. A token attends to its own vector and `size - 1` before."""

    batch: Batch
    cache: Tensor  # [slots, head_dim]
    size: int


class Entries(NamedTuple):
    """The compressed cache. A token attends to all finished entries, or to those `selected`."""

    batch: Batch
    cache: Tensor  # [slots, head_dim]
    selected: Tensor | None = None  # int32 [tokens, top_k], the result of an indexer's `Select`
