"""Sizes the KV cache, and so the longest possible sequence. All ranks reach the same result."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import psutil
from msgspec.structs import replace

from aioinfer.base.units import GIB, gib
from aioinfer.config.model import ModelConfig
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import ConfigError
from aioinfer.loader.memory import CPU_CACHE_BYTES, Precision
from aioinfer.machine.device import Device
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import manifest_of
from aioinfer.specs.cache import CacheSpec
from aioinfer.specs.cache_layout import CacheLayout, group_caches, pages_needed, size_cache
from aioinfer.specs.messages import Limits
from aioinfer.specs.parallel import ParallelState

log = logging.getLogger(__name__)

_MAX_HOST_SHARE = 0.8  # the most of the available memory to pin, since it cannot be swapped


class CacheSizing:
    def __init__(
        self,
        config: ModelConfig,
        spec: ModelSpec,
        parallel: ParallelState,
        specs: Sequence[CacheSpec],
        device: Device,
        wanted: Limits,
    ) -> None:
        """`specs` are this rank's. The groups come from the specs of each stage's first rank."""
        self._config = config
        self._device = device
        self._specs = specs
        precision = Precision.choose(config, spec, device.is_gpu)
        self._stages = [
            specs
            if first == parallel
            else manifest_of(spec, first, precision.activations, precision.cache).caches
            for rank in range(0, parallel.world_size, parallel.tp_size)
            for first in [dataclasses.replace(parallel, rank=rank)]
        ]
        self._wanted = group_caches(self._stages, wanted)

    def holding(self, tokens: int) -> Limits:
        """Limits with just enough pages for one sequence of at most `tokens` tokens."""
        limits = replace(self._wanted, max_length=min(tokens, self._wanted.max_length))
        return replace(limits, blocks=limits.blocks and pages_needed(limits, limits.max_length))

    def fit(self, collectives: Collectives, spare_memory: Callable[[Limits], int]) -> Limits:
        """Return the limits with as many pages as fit.

        `spare_memory` profiles a runner with the given limits, and returns the GPU's free bytes.
        """
        config = self._config
        wanted = self._wanted
        flags_to_raise = "--kv-cache-memory-bytes"
        if not wanted.blocks:
            return wanted
        if config.kv_cache_memory_bytes:
            nbytes = config.kv_cache_memory_bytes
        elif self._device.is_gpu:
            nbytes = spare_memory(wanted)
            flags_to_raise = "--gpu-memory-utilization or -tp"
        else:
            asked = (config.max_model_len or 0) + wanted.block_size
            nbytes = max(CPU_CACHE_BYTES, self.bytes_for(asked))

        def pages_of(limits: Limits) -> int:
            return collectives.all_reduce_min(CacheLayout(self._specs, limits).pages_in(nbytes))

        limits = size_cache(self._stages, wanted, pages_of)
        if (tokens := limits.max_length) < (needed := config.max_model_len or 2):
            held = self.bytes_of(limits)
            shorter = f", or use --max-model-len {tokens}" if tokens > 1 else ""
            raise ConfigError(
                f"The KV cache has room for {tokens} tokens ({gib(held)}), and one sequence needs "
                f"{needed} ({gib(self.bytes_for(needed))}). Raise {flags_to_raise}{shorter}."
            )
        return limits

    def with_host_pages(self, limits: Limits, collectives: Collectives) -> Limits:
        """The ranks share --kv-offloading-size equally.

        Blocks pass through host memory on their way to and from a disk. If only the disk is asked
        for, the host gets room for two of the longest sequences, or as much as the device has.
        """
        config = self._config
        if not (config.offloads and limits.blocks):
            return limits
        asked = int(config.kv_offloading_size * GIB) // config.world_size
        if not config.kv_offloading_size:
            pages = min(limits.blocks, 2 * pages_needed(limits, limits.max_length))
            asked = pages * CacheLayout(self._specs, limits).page_bytes
        available = (
            int(_MAX_HOST_SHARE * psutil.virtual_memory().available) // config.devices_per_host
        )
        if asked > available:
            log.warning(
                "--kv-offloading-size asks for %s on each rank, and the host has %s to spare.",
                gib(asked),
                gib(available),
            )
        pages = CacheLayout(self._specs, limits).pages_in(min(asked, available))
        pages = collectives.all_reduce_min(pages)
        can_hit = not any(group.encoder_tokens for group in limits.groups)
        has_disk = bool(config.kv_offloading_dir and pages and can_hit)
        return replace(limits, host_pages=pages, has_disk=has_disk)

    def bytes_of(self, limits: Limits) -> int:
        return limits.blocks * CacheLayout(self._specs, limits).page_bytes

    def bytes_for(self, tokens: int) -> int:
        """The bytes that this rank needs for one sequence of that length."""
        limits = self._wanted
        return pages_needed(limits, tokens) * CacheLayout(self._specs, limits).page_bytes
