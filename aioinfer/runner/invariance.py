"""Decides whether a model supports `--batch-invariant`, before its weights are loaded."""

from collections.abc import Collection

from aioinfer.config.attention import attention_backend
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.loader.memory import Precision
from aioinfer.models.network import ModelSpec

_INVARIANT_IN_C = frozenset(
    {
        "activate",
        "add_rms_norm",
        "gated_rms_norm",
        "look_up",
        "multiply",
        "plan_attention",
        "plan_causal_conv1d",
        "plan_scan",
        "rope_and_cache",
        "sample",
    }
)


def invariance_error(cause: str) -> ConfigError:
    return ConfigError(f"--batch-invariant (or VLLM_BATCH_INVARIANT=1) cannot be kept: {cause}.")


def require_invariance(
    config: ModelConfig,
    spec: ModelSpec,
    precision: Precision,
    shapes: Collection[KernelShape],
    in_triton: bool,
) -> None:
    if spec.head != "tokens":
        raise invariance_error("it covers generated tokens, and this model only pools")
    if config.decode_context_parallel_size > 1:
        raise invariance_error("-dcp's attention splits the keys by the size of the step")
    if spec.via_transformers:
        raise invariance_error("this model runs on transformers' layers")
    if config.kernels == "torch" or attention_backend(config.attention_backend) == "torch":
        raise invariance_error(
            "torch's kernels choose their order of summing by the size of the step"
        )
    if config.dtype in ("float32", "float") or (in_triton and precision.activations == "float32"):
        raise invariance_error("it needs --dtype bfloat16 or float16")

    if in_triton:
        from aioinfer.kernels.candidates.invariant import INVARIANT_KERNELS

        invariant: Collection[str] = INVARIANT_KERNELS
    else:
        invariant = _INVARIANT_IN_C
        if any(isinstance(shape, QuantizedProductShape) for shape in shapes):
            raise invariance_error("on a CPU, it needs weights that are not quantized")
        if config.adapter_slots:
            raise invariance_error("on a CPU, it cannot be used with LoRA")
        if config.kv_cache_dtype not in ("auto", "bfloat16"):
            raise invariance_error("on a CPU, it needs --kv-cache-dtype auto")
    if missing := sorted({shape.kernel for shape in shapes}.difference(invariant)):
        place = "" if in_triton else " on a CPU"
        raise invariance_error(
            f"there is no batch-invariant kernel{place} for {', '.join(missing)}"
        )
