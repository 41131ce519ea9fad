"""Reads what the machine has, and what a model needs. Both block, and both import torch."""

import math
from collections import Counter
from typing import get_args

import psutil

from aioinfer.app.assembly import tasks_of
from aioinfer.app.multi_model.placement import HOST, Demand, Machine
from aioinfer.base.progress import Progress
from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint, pinned
from aioinfer.loader.memory import CPU_CACHE_BYTES
from aioinfer.machine import nvidia
from aioinfer.machine.capability import for_capability
from aioinfer.specs.media import Modality

_SLEEPERS_SHARE = 0.5  # of the host's available memory, for the weights of sleeping GPU models
_MIN_LENGTH = 4096  # tokens of KV cache that a model without --max-model-len is sure to get
_CACHE_MARGIN = 1.25  # the estimate leaves out that a cache is made of whole pages


def cache_share(config: Config) -> float:
    """The share of the spare memory that KV caches take. The rest is for models that come later."""
    return 0.5 if config.allow_runtime_models else 1


def survey_machine(config: Config) -> Machine:
    """No GPU is opened, so a GPU that gets no model is left alone."""
    import torch

    from aioinfer.machine.device import CudaDevice

    share = config.gpu_memory_utilization
    host = psutil.virtual_memory()
    if config.device == "cpu" or (config.device == "auto" and not nvidia.has_gpu()):
        return Machine(Counter({HOST: min(host.available, int(share * host.total))}), host.total)
    if not torch.cuda.is_available():
        raise nvidia.why_unusable(torch.version.cuda)
    cards = [torch.cuda.get_device_properties(gpu) for gpu in range(torch.cuda.device_count())]
    capacity = Counter({HOST: int(_SLEEPERS_SHARE * host.available)})
    for gpu, card in enumerate(cards):
        capacity[gpu] = int(share * card.total_memory) - CudaDevice.CONTEXT_BYTES
    return Machine(
        capacity,
        min(card.total_memory for card in cards),
        min(10 * card.major + card.minor for card in cards),
    )


def survey_model(config: Config, server: Config, machine: Machine, progress: Progress) -> Demand:
    """Fetch and check a checkpoint's settings, and estimate the model's memory."""
    from aioinfer.loader.fit import Fit
    from aioinfer.machine.device import CudaDevice

    checkpoint = find_checkpoint(config, progress)
    spec = checkpoint.spec
    on_gpu = bool(machine.gpus)
    settled = for_capability(config, machine.capability, spec.overflows_float16)
    footprint = Fit(settled, spec, [machine.total_bytes] * config.world_size, on_gpu).footprint()

    retained = CudaDevice.NCCL_BYTES if on_gpu and config.world_size > 1 else 0
    working = footprint.step
    if on_gpu:  # eager steps and graphs each keep their own activations
        working += footprint.step + CudaDevice.LATER_BYTES + retained

    length = config.max_model_len or min(footprint.max_length, _MIN_LENGTH)
    min_cache = int(_CACHE_MARGIN * footprint.cache_bytes(length + config.block_size))
    max_cache = math.inf if on_gpu else max(min_cache, CPU_CACHE_BYTES)
    if spec.encoder:
        min_cache = max_cache = 0
    elif config.kv_cache_memory_bytes:
        min_cache = max_cache = config.kv_cache_memory_bytes
    elif config.gpu_memory_utilization != server.gpu_memory_utilization:  # the model's own share
        own = int(config.gpu_memory_utilization * machine.total_bytes)
        min_cache = max_cache = max(min_cache, own - footprint.weights - working)

    offloaded = int(config.kv_offloading_size * GIB) * config.data_parallel_size
    processors = checkpoint.processors if spec.vision else None
    return Demand(
        pinned(config, checkpoint),
        footprint.weights,
        working,
        min_cache,
        max_cache,
        retained,
        footprint.host_tables + offloaded,
        tasks_of(checkpoint, bool(checkpoint.pooler.answers)),
        footprint.max_length,
        frozenset(x for x in get_args(Modality) if getattr(processors, x, None) is not None),
    )
