"""The kernels in Triton. Grids depend only on shapes, so a CUDA graph can hold every launch."""

from aioinfer.kernels.triton.adapters import plan_adapters
from aioinfer.kernels.triton.attention import plan_attention
from aioinfer.kernels.triton.compressed_attention import compressed_attention, rope_heads
from aioinfer.kernels.triton.compression import compress_and_cache
from aioinfer.kernels.triton.context_parallel import merge_attention, merge_candidates
from aioinfer.kernels.triton.conv import plan_causal_conv1d
from aioinfer.kernels.triton.experts import fused_moe
from aioinfer.kernels.triton.gated_residual import inject_and_norm, mix_streams
from aioinfer.kernels.triton.hyper_connection import hyper_connect
from aioinfer.kernels.triton.indexer import plan_indexer
from aioinfer.kernels.triton.lookup import look_up
from aioinfer.kernels.triton.matrices import multiply
from aioinfer.kernels.triton.mla import plan_latent_attention, rope_and_cache_latent
from aioinfer.kernels.triton.ngrams import embed_ngrams
from aioinfer.kernels.triton.pointwise import (
    activate,
    add_rms_norm,
    rope_and_cache,
)
from aioinfer.kernels.triton.routing import route
from aioinfer.kernels.triton.sampling import sample
from aioinfer.kernels.triton.scan import gated_rms_norm, plan_scan
from aioinfer.kernels.triton.sparse_attention import norm_and_rotate, plan_sparse_attention

__all__ = [
    "activate",
    "add_rms_norm",
    "compress_and_cache",
    "compressed_attention",
    "embed_ngrams",
    "fused_moe",
    "gated_rms_norm",
    "hyper_connect",
    "inject_and_norm",
    "look_up",
    "merge_attention",
    "merge_candidates",
    "mix_streams",
    "multiply",
    "norm_and_rotate",
    "plan_adapters",
    "plan_attention",
    "plan_causal_conv1d",
    "plan_indexer",
    "plan_latent_attention",
    "plan_scan",
    "plan_sparse_attention",
    "rope_and_cache",
    "rope_and_cache_latent",
    "rope_heads",
    "route",
    "sample",
]
