"""Whole deployments on the `meta` device, at true depth: each rank fits its card, and runs."""

import re
import weakref
from collections import deque

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.fit import Fit
from aioinfer.machine.device import CudaDevice
from aioinfer.models.registry import manifest_of
from aioinfer.specs.parallel import ParallelState
from bench.gpu.families import spec_of
from tests.kernels.dry_run import MetaDevice, recording, start
from tests.kernels.replaying import at_once
from tests.kernels.shapes import LLAMA, spec
from tests.kernels.test_dry_run import run_step

pytestmark = pytest.mark.offline

QWEN_1_5 = spec(152_064, 8192, 24_576, 64, 64, 128, 32_768, depth=80, qkv_bias=True)
QWEN_2_5 = spec(152_064, 8192, 29_568, 64, 8, 128, 131_072, depth=80, qkv_bias=True)
LLAMA_3_1 = replace(LLAMA, layers=LLAMA.layers[:1] * 32)
CARD = 45 * GIB


class Allocator(TorchDispatchMode):
    """Counts the bytes that live `meta` tensors would take."""

    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakSet()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def reset_peak(self):
        self.peak = self.held


class Card(MetaDevice):
    """Budgets its memory with a real GPU's code."""

    _untracked = CudaDevice.CONTEXT_BYTES + CudaDevice.NCCL_BYTES
    LATER_BYTES = CudaDevice.LATER_BYTES
    memory_share, spare_memory = CudaDevice.memory_share, CudaDevice.spare_memory


@pytest.fixture
def allocator(monkeypatch):
    allocator = Allocator()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (CARD - allocator.held, CARD))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: allocator.held)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: allocator.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", allocator.reset_peak)
    # The sizes between these are in test_dry_run.py, and depth changes nothing about them.
    monkeypatch.setattr("aioinfer.runner.startup.buckets", lambda most: [1, most])
    for module in "startup", "cache_sizing":  # a manifest's tensors are on `meta` on a GPU too
        monkeypatch.setattr(f"aioinfer.runner.{module}.manifest_of", at_once(manifest_of))
    return allocator


def check_fit(model, parallel, **settings):
    sizes = {"tensor_parallel_size": parallel.tp_size, "pipeline_parallel_size": parallel.pp_size}
    memory = [Card().memory_share(0.9)] * parallel.world_size
    Fit(Config(**sizes, **settings), model, memory, on_gpu=True).check()


def deploy(allocator, model, parallel, depth=None):
    """Start a rank with default flags, and run its largest step within its share of the card."""
    check_fit(model, parallel)
    with recording(89) as recorder, allocator:
        recorder.launches = deque(maxlen=0)  # a launch that is kept would keep its tensors
        runner = start(model, parallel, Card())
        runner.graphs.discard()
        recorder.events.clear()
        recorder.strict = True
        run_step(runner, 2048, 256, 256)
    assert recorder.events.count("_activate") == (depth or len(model.layers)) // parallel.pp_size
    assert 0.85 * CARD < allocator.peak + Card._untracked <= 0.9 * CARD
    return runner


def assert_holds(allocator, runner, parameters):
    """Beside the weights and the cache are only the rows, the rotations and a step's buffers."""
    assert 0 <= allocator.held - runner.cache.nbytes - 2 * parameters < 0.5 * GIB


@pytest.mark.parametrize("rank", [0, 7])
def test_qwen_1_5_72b_on_eight_cards(allocator, rank):
    runner = deploy(allocator, QWEN_1_5, ParallelState(rank, tp_size=8))
    assert_holds(allocator, runner, 72_287_920_128 / 8)
    assert runner._kv_cache.layers[0].tensors[0].shape[2] == 8  # KV heads
    assert runner.limits.max_length == 32_768


def test_qwen_2_5_72b_on_four_cards_shrinks_its_length(allocator):
    parallel = ParallelState(0, tp_size=4)  # the one with the longest part of the MLP
    with pytest.raises(ConfigError, match=r"Try --max-model-len (\d+), or -tp 8\.") as refusal:
        check_fit(QWEN_2_5, parallel, max_model_len=131_072)
    suggested = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    runner = deploy(allocator, QWEN_2_5, parallel)
    assert_holds(allocator, runner, 72_706_203_648 / 4)
    limits = runner.limits
    assert 32_768 <= suggested <= limits.max_length < 131_072
    assert limits.max_length == limits.blocks * limits.block_size


@pytest.mark.parametrize("stage", range(4))
def test_llama_3_1_8b_in_four_stages(allocator, stage):
    runner = deploy(allocator, LLAMA_3_1, ParallelState(stage, pp_size=4))
    table = 128_256 * 4096
    assert_holds(allocator, runner, (8_030_261_248 - 2 * table) / 4 + table * (stage in (0, 3)))
    assert runner.limits.max_length == 131_072


def test_latent_attentions_scratch_is_counted(allocator):
    """DeepSeek-V3's attention at -tp 8, whose long prompts take 256 MiB more."""
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 2}
    config = AutoConfig.for_model("deepseek_v3", **layers, max_position_embeddings=163_840)
    model = spec_of(config.to_dict() | {"dtype": "bfloat16"})
    runner = deploy(allocator, model, ParallelState(0, tp_size=8), depth=2)
    assert runner.limits.max_length == 163_840
    assert allocator.peak - allocator.held > 256 << 20
