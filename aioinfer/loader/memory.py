"""The types and sizes that a rank works with, known before any weight is read."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from aioinfer.base.units import GIB, ITEM_BYTES
from aioinfer.config.model import DType, ModelConfig
from aioinfer.config.speculation import speculation_limits
from aioinfer.errors import ConfigError
from aioinfer.machine.cpus import usable_cores
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS, Limits

if TYPE_CHECKING:  # importing these at run time would import torch
    from aioinfer.layers.manifest import Manifest
    from aioinfer.models.network import ModelSpec

CPU_CACHE_BYTES = GIB

_CORE_STEP_FLOPS = 12 * 10**9  # about 0.2 s of a core with AVX2, in float32
_DECODE_FLOPS_PER_BYTE = 8  # what a CPU computes in the time that it reads a byte of weights
_ALIASES: dict[str, DType] = {"float": "float32", "half": "float16"}
_FLOAT8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


@dataclass(frozen=True)
class Precision:
    activations: DType
    packed: str | None = None
    """If the C kernels pack the matrices in 16 bits, the type that those are read in."""
    stated_cache: str | None = None
    """torch's name for the KV cache's type, if it is not the activations'."""

    @classmethod
    def choose(cls, config: ModelConfig, spec: "ModelSpec", on_gpu: bool) -> "Precision":
        stated = config.kv_cache_dtype
        cache = None if spec.encoder or stated == "auto" else _FLOAT8.get(stated, stated)
        precision = cls._of_dtype(config, spec, on_gpu)
        if precision.packed == "bfloat16" and not spec.encoder:
            cache = cache or "bfloat16"
        return replace(precision, stated_cache=cache)

    @classmethod
    def _of_dtype(cls, config: ModelConfig, spec: "ModelSpec", on_gpu: bool) -> "Precision":
        packs = not on_gpu and config.kernels == "auto" and not spec.via_transformers
        match config.dtype:
            case "half" | "float16" if spec.overflows_float16:
                raise ConfigError(
                    f"--dtype {config.dtype} cannot be used: this family's activations overflow "
                    "float16. Use bfloat16, or leave the flag out."
                )
            case "bfloat16" if packs:
                return cls("float32", packed="bfloat16")
            case "auto" | "half" | "float16" if packs:
                return cls("float32", packed=spec.dtype)
            case "float" | "half":
                return cls(_ALIASES[config.dtype])
            case "auto" if on_gpu:
                is_half = spec.dtype == "float16" and not spec.overflows_float16
                return cls("float16" if is_half else "bfloat16")
            case "auto":
                return cls("float32")
            case exact:
                return cls(exact)

    @property
    def cache(self) -> str:
        return self.stated_cache or self.activations

    def weight_bytes(self, manifest: "Manifest") -> int:
        item_bytes = 2 if self.packed else ITEM_BYTES[self.activations]
        unquantized = manifest.parameters - manifest.quantized_parameters
        return unquantized * item_bytes + manifest.quantized_bytes

    def image_bytes(self, spec: "ModelSpec", limits: Limits) -> int:
        """Estimate the vision encoder's cache, plus its activations for the largest crop."""
        if (vision := spec.vision) is None:
            return 0
        cached = ENCODER_CACHE_TOKENS * vision.depth * spec.hidden_size
        work = min(vision.max_tokens, limits.max_length) * vision.values_per_token
        return (cached + work) * ITEM_BYTES[self.activations]


def wanted_limits(
    config: ModelConfig, spec: "ModelSpec", on_gpu: bool, large: bool = False
) -> Limits:
    """The sizes that the flags ask for, with a KV cache of one block until memory is measured.

    `large` takes the defaults of a GPU that `is_large`.
    """
    if (config.max_model_len or 0) > spec.max_length:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is more than the {spec.max_length} positions "
            "that the model was made for. Lower it or leave it out."
        )
    max_num_seqs = config.max_num_seqs or (1024 if large else 256)
    default_tokens = 2048 if on_gpu else 512
    if large:
        default_tokens = 8192
    step_tokens = config.max_num_batched_tokens or max(default_tokens, max_num_seqs)
    max_length = config.max_model_len or spec.default_length or spec.max_length
    if spec.encoder:  # an encoder's prompts cannot be chunked
        step_tokens = max(step_tokens, max_length)
    has_encoder = spec.vision is not None or spec.encoder_tokens
    speculation = None
    if config.speculative_config:
        speculation = speculation_limits(config.speculative_config, on_gpu, spec.drafter)
    return Limits(
        max_length=max_length,
        max_num_seqs=min(max_num_seqs, step_tokens),
        max_num_batched_tokens=step_tokens,
        # Under decode context parallelism, each rank holds --block-size tokens of a block.
        block_size=config.block_size * config.decode_context_parallel_size,
        blocks=0 if spec.encoder else 1,
        stages=config.pipeline_parallel_size,
        adapter_slots=config.adapter_slots,
        speculation=speculation,
        # Whisper's rules ban the token whose raw probability shows that a clip has no speech.
        processed_logprobs=config.logprobs_mode == "processed_logprobs" and not spec.encoder_tokens,
        batch_invariant=config.batch_invariant,
        encoder_step_flops=_encoder_step_flops(config, spec) if has_encoder and not on_gpu else 0,
    )


def _encoder_step_flops(config: ModelConfig, spec: "ModelSpec") -> int:
    """An image or audio encoder's work between two steps on a CPU.

    The amount is at least a decode step's, or those steps would take most of the time.
    """
    from aioinfer.models.registry import manifest_of

    cores = max(1, usable_cores() // config.devices_per_host)
    return max(cores * _CORE_STEP_FLOPS, manifest_of(spec).active_bytes * _DECODE_FLOPS_PER_BYTE)


def step_bytes(limits: Limits, spec: "ModelSpec", manifest: "Manifest", samples: bool) -> int:
    """Estimate the largest step's activations, in 16 bits, and its logits in 16 and in 32."""
    activations = limits.max_num_batched_tokens * (8 * spec.hidden_size + 3 * manifest.widest)
    logits = limits.max_num_seqs * spec.vocab_size * 6 if samples else 0
    return activations + logits
