"""The kernels in plain torch: the CPU's path, and what the Triton kernels are checked against.

Several read lengths on the host, so a CUDA graph cannot hold those.
"""

from aioinfer.kernels.reference.adapters import plan_adapters
from aioinfer.kernels.reference.attention import plan_attention
from aioinfer.kernels.reference.compressed_attention import compressed_attention, rope_heads
from aioinfer.kernels.reference.compression import compress_and_cache
from aioinfer.kernels.reference.context_parallel import merge_attention, merge_candidates
from aioinfer.kernels.reference.experts import fused_moe, route
from aioinfer.kernels.reference.gated_residual import inject_and_norm, mix_streams
from aioinfer.kernels.reference.hyper_connection import hyper_connect
from aioinfer.kernels.reference.lookup import look_up
from aioinfer.kernels.reference.mla import (
    plan_indexer,
    plan_latent_attention,
    rope_and_cache_latent,
)
from aioinfer.kernels.reference.ngrams import embed_ngrams
from aioinfer.kernels.reference.pointwise import (
    activate,
    add_rms_norm,
    rope_and_cache,
)
from aioinfer.kernels.reference.quantized import multiply
from aioinfer.kernels.reference.recurrence import gated_rms_norm, plan_causal_conv1d, plan_scan
from aioinfer.kernels.reference.sampling import sample
from aioinfer.kernels.reference.sparse_attention import norm_and_rotate, plan_sparse_attention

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
