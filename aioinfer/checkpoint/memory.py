"""What a shard will take of a device's memory, known before any weight is read."""

from dataclasses import dataclass, replace

from aioinfer.checkpoint.sharding import Shard
from aioinfer.checkpoint.spec import ModelSpec, Quantization
from aioinfer.config import Config, DType
from aioinfer.errors import ConfigError
from aioinfer.flags.speculation import read_speculation
from aioinfer.messages import Limits

GIB = 1 << 30
CPU_CACHE_BYTES = GIB

_ALIASES: dict[str, DType] = {"float": "float32", "half": "float16"}
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_FLOAT8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.2f} MiB"


@dataclass(frozen=True)
class Precision:
    activations: DType
    packed: bool = False
    """Matrices are kept in whichever 16-bit format the CPU multiplies fastest."""
    float8_cache: str | None = None
    """torch's name for the KV cache's type, where that is not the activations'."""

    @classmethod
    def choose(cls, config: Config, spec: ModelSpec, on_gpu: bool) -> "Precision":
        float8 = _FLOAT8.get(config.kv_cache_dtype) if spec.encoder is None else None
        return replace(cls._of_dtype(config, spec, on_gpu), float8_cache=float8)

    @classmethod
    def _of_dtype(cls, config: Config, spec: ModelSpec, on_gpu: bool) -> "Precision":
        match config.dtype:
            case "half" | "float16" if spec.overflows_float16:
                raise ConfigError(
                    f"--dtype {config.dtype} cannot be used: this family's activations overflow "
                    "float16. Use bfloat16, or leave the flag out."
                )
            case "float" | "half":
                return cls(_ALIASES[config.dtype])
            case "auto" if on_gpu:
                is_half = spec.dtype == "float16" and not spec.overflows_float16
                return cls("float16" if is_half else "bfloat16")
            case "auto":
                return cls("float32", packed=True)
            case exact:
                return cls(exact)

    def weight_bytes(self, shard: Shard) -> int:
        dense = 2 if self.packed else _BYTES[self.activations]
        if (how := shard.spec.quantization) is None:
            return shard.parameters * dense
        quantized = shard.quantized_parameters
        return (shard.parameters - quantized) * dense + int(quantized * _bytes_each(how, shard))

    def adapter_bytes(self, shard: Shard, config: Config) -> int:
        lines = config.adapter_slots * config.max_lora_rank
        return lines * shard.adapter_columns * _BYTES[self.activations]

    def kv_bytes_per_token(self, shard: Shard) -> int:
        return shard.kv_values_per_token * (1 if self.float8_cache else _BYTES[self.activations])


def _bytes_each(how: Quantization, shard: Shard) -> float:
    """Of a quantized weight, with its share of a scale and a zero point."""
    group = how.group or shard.spec.hidden_size
    if how.kind == "float8":
        return 1 + 4 / group
    whole, ranks = (4 + 20 / group) / 8, shard.parallel.tp_size
    if not how.act_order or ranks == 1:
        return whole
    # A third of the weights are cut across their groups, and each part is padded to runs of 32.
    padding = 31 if shard.spec.experts else 16  # the worst case, or the mean
    padded = min(max(group / ranks + padding, 32), group) * ranks / group
    return (2 * whole + padded * (4 + 20 / 32) / 8) / 3


def wanted_limits(config: Config, spec: ModelSpec, on_gpu: bool) -> Limits:
    """The sizes that the flags ask for, with a KV cache of one block until memory is measured."""
    if (config.max_model_len or 0) > spec.max_length:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} is more than the {spec.max_length} positions "
            "that the model was made for. Lower it or leave it out."
        )
    step_tokens = config.max_num_batched_tokens or max(2048 if on_gpu else 512, config.max_num_seqs)
    max_length = config.max_model_len or spec.default_length or spec.max_length
    if spec.encoder is not None:  # whose texts cannot be chunked
        step_tokens = max(step_tokens, max_length)
    return Limits(
        max_length=max_length,
        max_rows=min(config.max_num_seqs, step_tokens),
        max_step_tokens=step_tokens,
        block_size=config.block_size,
        blocks=int(spec.encoder is None),
        stages=config.pipeline_parallel_size,
        adapter_slots=config.adapter_slots,
        speculation=read_speculation(config, on_gpu),
    )
