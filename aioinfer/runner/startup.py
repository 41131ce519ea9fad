"""From a model's spec to a runner that is ready: nothing compiles or is captured after this."""

from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from aioinfer.bar import Bar
from aioinfer.checkpoint.memory import CPU_CACHE_BYTES, Precision, gib, wanted_limits
from aioinfer.checkpoint.sharding import Shard
from aioinfer.checkpoint.spec import TensorIndex
from aioinfer.config import Config
from aioinfer.device import Device
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.kernels import Kernels
from aioinfer.kernels.compile_cache import writable_cache
from aioinfer.kernels.native import Native
from aioinfer.kernels.previous import WithPreviousNames
from aioinfer.kernels.shard_shapes import shapes_of
from aioinfer.messages import Limits
from aioinfer.models import matrices
from aioinfer.models.adapters import AdapterTable
from aioinfer.models.bert import Bert
from aioinfer.models.gpt2 import Gpt2
from aioinfer.models.layers import Workshop
from aioinfer.models.llama import Llama
from aioinfer.models.matrices import Format
from aioinfer.models.network import Network
from aioinfer.models.weights import Weights
from aioinfer.progress import Progress
from aioinfer.runner.adapter_store import AdapterStore
from aioinfer.runner.fallbacks import Fallbacks
from aioinfer.runner.graphs import buckets
from aioinfer.runner.model_runner import ModelRunner


@dataclass
class Startup:
    """Every rank goes through this together, and they agree on sizes and on any fallback."""

    config: Config
    shard: Shard
    device: Device
    collectives: Collectives
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        spec, on_gpu = self.shard.spec, self.device.is_gpu
        self._precision = Precision.choose(self.config, spec, on_gpu)
        self._dtype: torch.dtype = getattr(torch, self._precision.activations)
        self._cache_dtype: torch.dtype = getattr(
            torch, self._precision.float8_cache or self._precision.activations
        )
        self._wanted = wanted_limits(self.config, spec, on_gpu)
        self.fallbacks = Fallbacks(self.config, self.device, self.collectives, self.progress)

    def run(self, index: TensorIndex | None) -> ModelRunner:
        compiles = self.device.id.type == "cuda" and self.config.kernels != "torch"
        with writable_cache() if compiles else nullcontext():
            model = self._load_model(index, kernels := self._choose_kernels())
            model.kernels = kernels  # goes with WithPreviousNames
            limits = self._fit_cache(model)
            self.progress.enter("warming up")
            return self._warm_runner(model, limits, buckets(limits.max_step_tokens))

    def _choose_kernels(self) -> Kernels:
        rank = self.config.max_lora_rank if self.config.adapter_slots else 0
        shapes = shapes_of(self.shard, rank, self._wanted.speculation)
        return self.fallbacks.choose_kernels(shapes, self._dtype, self._cache_dtype)

    def _load_model(self, index: TensorIndex | None, kernels: Kernels) -> Network:
        self.progress.enter("loading weights")
        packing, matrix_dtype = self._packing(kernels)
        with (
            packing as format,
            Bar(
                desc="Loading weights",
                total=self.shard.parameters,
                unit="",
                unit_scale=True,
                leave=False,
                hidden=self.shard.parallel.rank > 0,
            ) as bar,
        ):

            def on_read(values: int) -> None:
                bar.update(values)
                self.progress.tick()

            spec, device = self.shard.spec, self.device.id
            shop = Workshop(
                shard=self.shard,
                weights=Weights(spec, index, device, self._dtype, on_read, matrix_dtype),
                format=format,
                kernels=WithPreviousNames(kernels),
                collectives=self.collectives,
                adapters=self._adapter_table(),
                cache_dtype=self._precision.float8_cache or self._precision.activations,
            )
            with closing(shop.weights):
                if spec.encoder:
                    return Bert(shop, spec.encoder, self._wanted.max_length)
                return (Gpt2 if spec.learned_positions else Llama)(shop, self._wanted.max_length)

    def _packing(self, kernels: Kernels) -> tuple[AbstractContextManager[Format], torch.dtype]:
        """The matrices' format, and the type that it wants them in."""
        if not self._precision.packed:
            return nullcontext(matrices.dense), self._dtype
        is_exact = self.shard.spec.dtype == "bfloat16"
        if isinstance(kernels, Native) and is_exact and not matrices.has_amx():
            return nullcontext(kernels.matrix), torch.bfloat16
        return matrices.on_every_core(matrices.fastest_on_this_cpu()), self._dtype

    def _adapter_table(self) -> AdapterTable | None:
        slots, rank = self.config.adapter_slots, self.config.max_lora_rank
        return AdapterTable(self.shard, slots, rank, self._dtype, self.device.id) if slots else None

    def _fit_cache(self, model: Network) -> Limits:
        config, wanted = self.config, self._wanted
        if not (per_token := self._precision.kv_bytes_per_token(self.shard)):
            return wanted
        if config.kv_cache_memory_bytes:
            size, cure = config.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
        elif self.device.is_gpu:
            self.progress.enter("measuring memory")
            largest = buckets(wanted.max_step_tokens)[-1:]
            size = self.device.spare_memory(
                config.gpu_memory_utilization, lambda: self._warm_runner(model, wanted, largest)
            )
            cure = "--gpu-memory-utilization or -tp"
        else:
            asked = (config.max_model_len or 0) + wanted.block_size
            size, cure = max(CPU_CACHE_BYTES, asked * per_token), "--kv-cache-memory-bytes"

        blocks = self.collectives.all_reduce_min(max(size, 0) // (per_token * wanted.block_size))
        tokens = blocks * wanted.block_size
        if tokens < (needed := config.max_model_len or 2):
            shorter = f", or use --max-model-len {tokens}" if tokens > 1 else ""
            raise ConfigError(
                f"The KV cache has room for {tokens} tokens ({gib(tokens * per_token)}), and one "
                f"sequence needs {needed} ({gib(needed * per_token)}). Raise {cure}{shorter}."
            )
        return replace(wanted, blocks=blocks, max_length=min(wanted.max_length, tokens))

    def _warm_runner(self, model: Network, limits: Limits, sizes: list[int]) -> ModelRunner:
        table, most = model.adapters, self.config.max_cpu_loras
        store = AdapterStore(table, self.device, most) if table else None
        runner = ModelRunner(
            model,
            limits,
            self.device,
            self.collectives,
            self.progress.tick,
            store,
            self._cache_dtype,
        )
        if not self.device.is_gpu:
            return runner
        # Largest first, so that the others fit in the memory that torch has then cached.
        for size in sorted({*sizes, limits.max_step_tokens}, reverse=True):
            runner.dummy_run(size)
        runner.dummy_sampler_run()
        self.fallbacks.capture(runner.graphs, sizes)
        self.device.synchronize()
        return runner
