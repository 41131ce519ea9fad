"""Refuses a model that cannot fit before any of it is read, and says what would."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import psutil

from aioinfer.base.units import GIB, ITEM_BYTES, gib
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.kernels.mla import MAX_EXPANDED_BYTES
from aioinfer.kernels.native.binding import bind
from aioinfer.kernels.quantized import SCRATCH_BYTES
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.mla import LatentAttentionShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.kernels.shapes.sparse_attention import SparseAttentionShape
from aioinfer.layers.lora import columns_for
from aioinfer.loader.context_parallel import ShardableCaches
from aioinfer.loader.footprint import Footprint
from aioinfer.loader.memory import Precision, step_bytes, wanted_limits
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import manifest_of
from aioinfer.specs.cache import CacheSpec, PagedSpec
from aioinfer.specs.messages import Limits
from aioinfer.specs.parallel import ParallelState

log = logging.getLogger(__name__)

_MIN_DCP_GAIN = 1.25  # times the tokens, for -dcp to be worth its transfers


class _Budget(NamedTuple):
    """One rank's memory, and the bytes that each use takes."""

    rank: int
    memory: int
    weights: int
    step: int
    adapters: int
    caches: Sequence[CacheSpec]
    limits: Limits

    @property
    def tokens(self) -> int:
        """The tokens of KV cache that fit: as sequences of the maximum length, or else as one."""
        room = self.memory - self.weights - self.step - self.adapters
        longest = self.limits.max_length
        if room >= (each := self.cache_bytes(longest)):
            return room * longest // max(1, each)
        return bisect_right(range(1, longest + 1), room, key=self.cache_bytes)

    def cache_bytes(self, tokens: int) -> int:
        """The cache bytes of one sequence of `tokens` tokens.

        A sliding window also holds one step's tokens, and a recurrent state has two snapshots.
        """
        size = self.limits.block_size
        return sum(
            each.block_bytes(size)
            * min(tokens, (each.window or tokens) + self.limits.max_num_batched_tokens)
            // size
            if isinstance(each, PagedSpec)
            else each.nbytes * 3
            for each in self.caches
        )


class Fit:
    """An optimistic estimate of memory use. The ranks measure it once they have loaded."""

    def __init__(
        self, config: ModelConfig, spec: ModelSpec, memory: Sequence[int], on_gpu: bool
    ) -> None:
        """`memory` is what each rank reports that it may use."""
        self._config = config
        self._spec = spec
        self._memory = memory
        self._on_gpu = on_gpu
        self._precision = Precision.choose(config, spec, on_gpu)
        self._lacks_compiler = self._precision.packed is not None and not _has_c_kernels()
        if self._lacks_compiler:
            self._precision = replace(self._precision, packed=None)
        self._limits = wanted_limits(config, spec, on_gpu)
        self._host_bytes = self._host_table_bytes()

    def check(self) -> str:
        """Describe the tightest rank's memory, or raise a ConfigError that says what would fit."""
        config = self._config
        # Another replica may already hold the tables, so the available memory is no limit.
        if self._host_bytes > (total := psutil.virtual_memory().total):
            raise ConfigError(
                f"The model does not fit: its n-gram tables take {gib(self._host_bytes)} of host "
                f"memory, and this host has {gib(total)}. Try a checkpoint with quantized tables."
            )
        tp_size = config.tensor_parallel_size
        dcp_size = config.decode_context_parallel_size
        if dcp_size > 1:
            self._shardable.require(tp_size, dcp_size)
        budget = self._tightest(tp_size, dcp_size, self._memory)
        tokens = budget.tokens
        needed = config.max_model_len or min(self._spec.max_length, 256)
        numbers = (
            f"rank {budget.rank} has {gib(budget.memory)}, its weights take {gib(budget.weights)} "
            f"and a step {gib(budget.step)}"
        )
        if adapters := budget.adapters:
            numbers += f", beside {gib(adapters)} of adapter slots"
        if self._host_bytes:
            numbers += f", with {gib(self._host_bytes)} of n-gram tables in host memory"
        if tokens >= needed and self._spec.encoder:
            return numbers
        larger_dcp_size, sharded_tokens = self._with_largest_dcp(budget)
        if tokens >= needed:
            numbers += f", which leaves room for up to {tokens:,} tokens of KV cache"
            if sharded_tokens < _MIN_DCP_GAIN * tokens:
                return numbers
            advice = (
                f"Several ranks hold the same KV cache. With -dcp {larger_dcp_size} they share it "
                f"out, and it has room for {sharded_tokens / tokens:.1f} times the tokens"
            )
            log.info("%s.", advice)
            return f"{numbers}. {advice}"

        remedies = [f"-dcp {larger_dcp_size}"] if sharded_tokens >= needed else []
        if tokens >= 512:  # rounded well down, since this is only an estimate
            remedies.append(f"--max-model-len {1 << ((tokens * 3 // 4).bit_length() - 1)}")
        if self._on_gpu and (flags := self._smallest_layout(needed)):
            remedies.append(flags)
        if self._lacks_compiler:
            remedies.append("a working C compiler, with which weights are kept in 16 bits")
        if adapters:
            remedies.append("a lower --max-loras or --max-lora-rank")
        if self._on_gpu and config.gpu_memory_utilization < 0.9:
            remedies.append("a higher --gpu-memory-utilization")
        cache = budget.cache_bytes(needed)
        raise ConfigError(
            f"The model does not fit: {numbers}, and {needed} tokens of KV cache take "
            f"{gib(cache)}. Try {', or '.join(remedies or ['a smaller model'])}."
        )

    @cached_property
    def _shardable(self) -> ShardableCaches:
        return ShardableCaches(self._spec)

    def _largest_dcp_size(self, tp_size: int) -> int:
        if tp_size == 1 or self._config.batch_invariant:  # that mode refuses -dcp
            return 1
        return self._shardable.largest_dcp_size(tp_size)

    def _with_largest_dcp(self, tightest: _Budget) -> tuple[int, int]:
        """The largest -dcp that the model can use, and the tokens that the rank then holds."""
        config = self._config
        tp_size = config.tensor_parallel_size
        dcp_size = self._largest_dcp_size(tp_size)
        if dcp_size <= config.decode_context_parallel_size:
            return dcp_size, tightest.tokens
        stages = config.pipeline_parallel_size
        # With stages, another one may then be the tightest.
        ranks = range(tightest.rank % tp_size, config.world_size, tp_size)
        places = (ParallelState(rank, tp_size, stages, dcp_size=dcp_size) for rank in ranks)
        return dcp_size, min(self._budget(each, self._memory).tokens for each in places)

    def footprint(self) -> Footprint:
        config = self._config
        sizes = config.tensor_parallel_size, config.decode_context_parallel_size
        budgets = self._budgets(*sizes, self._memory)
        return Footprint(
            weights=max(each.weights + each.adapters for each in budgets),
            step=max(each.step for each in budgets),
            cache_bytes=lambda tokens: max(each.cache_bytes(tokens) for each in budgets),
            max_length=self._limits.max_length,
            host_tables=self._host_bytes,
        )

    def _host_table_bytes(self) -> int:
        """The tables that stay in this host's memory. All replicas on the host share them."""
        if not self._spec.has_host_tables:
            return 0
        config = self._config
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        ranks = range(config.ranks_per_host)
        return sum(
            manifest_of(
                self._spec, ParallelState(rank, *sizes), self._precision.activations
            ).host_bytes
            for rank in ranks
        )

    def _tightest(self, tp_size: int, dcp_size: int, memory: Sequence[int]) -> _Budget:
        return min(self._budgets(tp_size, dcp_size, memory), key=_tightness)

    def _budgets(self, tp_size: int, dcp_size: int, memory: Sequence[int]) -> list[_Budget]:
        stages = self._config.pipeline_parallel_size
        ranks = (
            ParallelState(rank, tp_size, stages, dcp_size=dcp_size)
            for rank in range(tp_size * stages)
        )
        return [self._budget(each, memory) for each in ranks]

    def _smallest_layout(self, needed: int) -> str | None:
        """The flags for the smallest larger -tp that fits, with -dcp only if it needs that."""
        stages = self._config.pipeline_parallel_size
        for size in (2, 4, 8, 16, 32, 64):
            if size <= self._config.tensor_parallel_size:
                continue
            memory = [max(self._memory) - GIB] * (size * stages)  # less NCCL's buffers
            try:
                for dcp_size in sorted({1, self._largest_dcp_size(size)}):
                    if self._tightest(size, dcp_size, memory).tokens >= needed:
                        is_unchanged = dcp_size == self._config.decode_context_parallel_size == 1
                        return f"-tp {size}" if is_unchanged else f"-tp {size} -dcp {dcp_size}"
            except ConfigError:  # the model cannot be sharded over so many ranks
                break
        return None

    def _budget(self, parallel: ParallelState, memory: Sequence[int]) -> _Budget:
        config = self._config
        spec = self._spec
        block_size = config.block_size * parallel.dcp_size
        limits = msgspec.structs.replace(self._limits, block_size=block_size)
        precision = self._precision
        manifest = manifest_of(spec, parallel, precision.activations, precision.cache)
        share_of_host = (min(memory) - self._host_bytes) // config.devices_per_host
        own = memory[parallel.rank] if self._on_gpu else share_of_host
        step = step_bytes(limits, spec, manifest, parallel.is_last_stage and spec.head == "tokens")
        if parallel.is_first_stage:
            step += precision.image_bytes(spec, limits)
        if self._on_gpu:
            widest = manifest.widest * spec.hidden_size
            step += max((_scratch_bytes(x, widest, limits) for x in manifest.kernels), default=0)
            step += max((_gathered_bytes(x, limits) for x in manifest.kernels), default=0)
        bytes_per_lora_rank = (
            sum(map(columns_for, manifest.linears)) * ITEM_BYTES[precision.activations]
        )
        return _Budget(
            rank=parallel.rank,
            memory=max(0, own),
            weights=precision.weight_bytes(manifest),
            step=step,
            adapters=config.adapter_slots * config.max_lora_rank * bytes_per_lora_rank,
            caches=manifest.caches,
            limits=limits,
        )


def _has_c_kernels() -> bool:
    """Only the C kernels multiply packed weights. The ranks find this build in the cache."""
    try:
        bind()
    except Exception:  # a rank falls back on any failure too, and logs its cause
        return False
    return True


def _tightness(budget: _Budget) -> tuple[int, int]:
    return budget.tokens, budget.memory - budget.weights


def _scratch_bytes(shape: KernelShape, widest: int, limits: Limits) -> int:
    """A kernel's scratch memory in a large step. `widest` is the largest matrix's size."""
    if isinstance(shape, QuantizedProductShape) and shape.layout.kind != "float8":
        return min(SCRATCH_BYTES, 2 * widest)  # the weight, made dense for cuBLAS
    if isinstance(shape, LatentAttentionShape) and shape.top_k is None:
        return min(MAX_EXPANDED_BYTES, 2 * shape.sizes.expanded * limits.max_length // shape.shards)
    return 0


def _gathered_bytes(shape: KernelShape, limits: Limits) -> int:
    """Under -dcp, a large step's queries and partial results for all heads of the group."""
    if isinstance(shape, LatentAttentionShape) and shape.shards > 1:
        absorbed = 2 * shape.latent_dim + shape.rope_dim
        per_head = shape.nope_dim + shape.rope_dim + absorbed + shape.value_dim
    elif isinstance(shape, AttentionShape | SparseAttentionShape) and shape.shards > 1:
        per_head = 4 * shape.head_dim  # the queries, the results, and those as sent and received
    else:
        return 0
    return 2 * limits.max_num_batched_tokens * shape.heads * per_head
