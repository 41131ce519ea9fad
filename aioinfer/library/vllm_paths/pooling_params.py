"""The names of `vllm.pooling_params`."""

from aioinfer.library.params import PoolingParams

__all__ = ["PoolingParams"]
