"""Takes a model's spec to a runner that is ready. Nothing is compiled or captured afterwards."""

from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from aioinfer.base.bar import Bar
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.model import ModelConfig
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.kernels.compile_cache import writable_cache
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.kernels.shapes.sampling import PromptLookupShape, SamplingShape
from aioinfer.kernels.table import KernelTable
from aioinfer.layers.builder import Builder
from aioinfer.layers.host_memory import HostMemory
from aioinfer.layers.lora import AdapterTable, lora_shapes
from aioinfer.layers.manifest import Manifest
from aioinfer.layers.weights import Weights
from aioinfer.loader.memory import Precision, step_bytes, wanted_limits
from aioinfer.machine.device import Device
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.registry import build, manifest_of
from aioinfer.runner.adapter_store import AdapterStore
from aioinfer.runner.cache_sizing import CacheSizing
from aioinfer.runner.fallbacks import Fallbacks
from aioinfer.runner.graphs import buckets, warm_up_sizes
from aioinfer.runner.invariance import require_invariance
from aioinfer.runner.logits_check import LogitsCheck
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.specs.messages import Limits
from aioinfer.specs.parallel import ParallelState

_STEP_MARGIN = 4  # times a step's estimated memory, so that measuring it cannot run out
_MIN_CACHE_SHARE = 0.6  # of the KV cache must remain if a large GPU's bigger batches are taken


@dataclass
class Startup:
    """The start-up of one rank. All ranks run it together, and agree on sizes and fallbacks."""

    config: ModelConfig
    spec: ModelSpec
    parallel: ParallelState
    device: Device
    collectives: Collectives
    progress: Progress = field(default_factory=Progress)
    host_memory_fd: int | None = None
    """The file in which the host's replicas share the tables that stay in host memory."""

    def __post_init__(self) -> None:
        spec = self.spec
        on_gpu = self.device.is_gpu
        self._precision = Precision.choose(self.config, spec, on_gpu)
        self._dtype: torch.dtype = getattr(torch, self._precision.activations)
        self._cache_dtype: torch.dtype = getattr(torch, self._precision.cache)
        self._wanted = wanted_limits(self.config, spec, on_gpu)
        self.fallbacks = Fallbacks(self.config, self.device, self.collectives, self.progress)
        self.collectives.batch_invariant = self.config.batch_invariant

    def run(
        self, index: TensorIndex | None, limits: Limits | None = None, model: Network | None = None
    ) -> ModelRunner:
        """After a restart the `limits` are given, and on rank 0 the `model` that it has kept."""
        compiles = self.device.id.type == "cuda" and self.config.kernels != "torch"
        with writable_cache() if compiles else nullcontext():
            types = self._precision.activations, self._precision.cache
            manifest = manifest_of(self.spec, self.parallel, *types, stored=index)
            kernels = self._choose_kernels(manifest)
            model = model or self._load_model(manifest, index)
            model.kernels = kernels
            check = self._check_logits(model, manifest)
            if limits is None:
                limits = self._choose_limits(model, manifest)
                limits = self._sizing(model, limits).with_host_pages(limits, self.collectives)
            self.progress.enter("warming up")
            runner = self._warm_runner(model, limits, buckets(limits.max_num_batched_tokens))
            if check is not None:
                check.verify_graphs(runner, self.fallbacks)
                if self.config.batch_invariant:
                    check.verify_invariance(runner)
            return runner

    def new_runner(
        self, model: Network, limits: Limits, adapters: AdapterStore | None = None
    ) -> ModelRunner:
        """Allocate a KV cache and a step's buffers. No other rank takes part."""
        return ModelRunner(
            model, limits, self.device, self.collectives, self.progress.tick, adapters
        )

    def warm_up(self, runner: ModelRunner, sizes: list[int] | None = None) -> None:
        """Compile what a step needs, and capture graphs of those sizes, or else of every size."""
        if not self.device.is_gpu:
            is_eager = self.config.enforce_eager or self.spec.via_transformers
            if self.fallbacks.native is not None and self.parallel.tp_size == 1 and not is_eager:
                runner.graphs.use_tapes()
            return
        max_tokens = runner.limits.max_num_batched_tokens
        sizes = sizes or buckets(max_tokens)
        for size in warm_up_sizes(sizes, max_tokens):
            runner.dummy_run(size)
        runner.dummy_sampler_run()
        self.fallbacks.capture(runner.graphs, sizes)
        self.device.synchronize()

    def _check_logits(self, model: Network, manifest: Manifest) -> LogitsCheck | None:
        """Check the kernels' logits. transformers' layers have their own check, and no graphs."""
        if self.spec.via_transformers:
            self.fallbacks.drop_graphs("transformers' layers cannot be captured")
        if self.spec.via_transformers or (choice := self.fallbacks.choice) is None:
            return None
        self.progress.enter("checking logits")
        # An interpreter would take minutes over a large step. And a large step's 4-bit inputs move
        # the logits as far as a fault would, so only their product's own check can judge them.
        large_steps = self.device.id.type == "cuda" and not any(
            isinstance(shape, QuantizedProductShape) and shape.layout.float4_inputs
            for shape in manifest.kernels
        )
        check = LogitsCheck(
            model, self.collectives, manifest.kernels, self._cache_dtype, large_steps
        )
        limits = self._sizing(model, self._wanted).holding(check.length)
        check.verify_kernels(self.new_runner(model, limits), choice)
        self.device.release()
        return check

    def _choose_limits(self, model: Network, manifest: Manifest) -> Limits:
        """Size the cache. A large GPU's bigger batches are taken if they cost no context length,
        and little of the cache."""
        config = self.config
        measure = partial(self._spare_memory, model)
        sizing = self._sizing(model, self._wanted)
        limits = sizing.fit(self.collectives, measure)
        larger = wanted_limits(config, self.spec, self.device.is_gpu, large=True)
        if larger == self._wanted or config.kv_cache_memory_bytes or not self.device.is_gpu:
            return limits
        step = step_bytes(larger, self.spec, manifest, samples=model.head is not None)
        has_room = sizing.bytes_of(limits) >= _STEP_MARGIN * step
        if not self.fallbacks.on_every_rank(self.device.is_large and has_room):
            return limits
        with suppress(ConfigError):  # --max-model-len no longer fits
            larger = self._sizing(model, larger).fit(self.collectives, measure)
            keeps_cache = larger.cache_tokens >= _MIN_CACHE_SHARE * limits.cache_tokens
            if keeps_cache and larger.max_length == limits.max_length:
                return larger
        return limits

    def _sizing(self, model: Network, wanted: Limits) -> CacheSizing:
        specs = model.cache_specs
        return CacheSizing(self.config, self.spec, self.parallel, specs, self.device, wanted)

    def _choose_kernels(self, manifest: Manifest) -> KernelTable:
        shapes: set[KernelShape] = set(manifest.kernels)
        if self.config.adapter_slots:
            shapes |= lora_shapes(manifest.linears, self.config.max_lora_rank)
        if self.parallel.is_last_stage and self.spec.head == "tokens":
            shapes.add(SamplingShape(vocab_size=self.spec.vocab_size))
            if self._wanted.speculation is not None and self.spec.drafter is None:
                shapes.add(PromptLookupShape(speculation=self._wanted.speculation))
        if self.config.batch_invariant:
            in_triton = self.fallbacks.wants_triton
            require_invariance(self.config, self.spec, self._precision, shapes, in_triton)
        return self.fallbacks.choose_kernels(shapes, self._dtype, self._cache_dtype)

    def _load_model(self, manifest: Manifest, index: TensorIndex | None) -> Network:
        self.progress.enter("loading weights")
        packer = None
        matrix_dtype = self._dtype
        if self._precision.packed and self.fallbacks.native is not None:
            matrix_dtype = getattr(torch, self._precision.packed)
            packer = self.fallbacks.native.packer(matrix_dtype)
        with Bar(
            desc="Loading weights",
            total=manifest.parameters,
            unit="",
            unit_scale=True,
            leave=False,
            hidden=self.parallel.rank > 0,
        ) as bar:

            def on_read(values: int) -> None:
                bar.update(values)
                self.progress.tick()

            with closing(Weights(index, self.device, matrix_dtype, on_read)) as weights:
                b = Builder(
                    parallel=self.parallel,
                    collectives=self.collectives,
                    dtype_name=self._precision.activations,
                    cache_dtype=self._precision.cache,
                    max_length=self._wanted.max_length,
                    quant_config=self.spec.quantization,
                    stored=index,
                    weights=weights,
                    packer=packer,
                    invariant_products=self.config.batch_invariant and self.fallbacks.wants_triton,
                    host_memory=HostMemory(self.host_memory_fd, self.parallel.rank),
                    adapters=self._adapter_table(manifest),
                )
                model = build(b, self.spec)
        if manifest.host_bytes:
            b.host_memory.mark_filled()
        return model

    def _adapter_table(self, manifest: Manifest) -> AdapterTable | None:
        slots = self.config.adapter_slots
        rank = self.config.max_lora_rank
        if not slots:
            return None
        return AdapterTable(manifest.linears, slots, rank, self._dtype, self.device.id)

    def _spare_memory(self, model: Network, limits: Limits) -> int:
        self.progress.enter("measuring memory")
        largest = buckets(limits.max_num_batched_tokens)[-1:]
        spare = self.device.spare_memory(
            self.config.gpu_memory_utilization, lambda: self._warm_runner(model, limits, largest)
        )
        return spare - (
            self._precision.image_bytes(self.spec, limits) if model.vision_encoder else 0
        )

    def _warm_runner(self, model: Network, limits: Limits, sizes: list[int]) -> ModelRunner:
        table = model.adapters
        store = AdapterStore(table, self.device, self.config.max_cpu_loras) if table else None
        runner = self.new_runner(model, limits, store)
        self.warm_up(runner, sizes)
        return runner
