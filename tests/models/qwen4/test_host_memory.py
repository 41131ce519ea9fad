"""The table of n-grams is counted in the host's memory, once, and never in a GPU's."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.layers.host_memory import HostMemory
from aioinfer.loader.fit import Fit
from bench.gpu.families import CONFIGS, spec_of
from tests.models.qwen4.making import require_qwen4

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def with_host(monkeypatch, gib):
    memory = SimpleNamespace(total=int(gib * GIB), available=int(gib * GIB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def check_fit(gib, on_gpu=True, config=None, **flags):
    """Four of Qwen3.8-Flash-Next's layers, with its whole table of 51.2 billion values."""
    require_qwen4()
    sizes = {"num_hidden_layers": 4, "ngram_vocab_size_base": 20_000_000}
    spec = spec_of(CONFIGS["Qwen3.8-Flash-Next"] | sizes | (config or {}))
    settings = Config(max_model_len=256, **flags)
    return Fit(settings, spec, [gib * GIB] * settings.world_size, on_gpu).check()


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel_size": 2, "data_parallel_size": 4}])
def test_a_host_needs_room_for_one_table(monkeypatch, flags):
    with_host(monkeypatch, 100)
    assert "95.37 GiB of n-gram tables in host memory" in check_fit(20, **flags)
    with_host(monkeypatch, 90)
    with pytest.raises(ConfigError, match=r"tables take 95\.37 GiB of host memory"):
        check_fit(20, **flags)
    assert "47.68 GiB of n-gram" in check_fit(20, config={"quantization_config": FP8}, **flags)


def test_a_cpu_holds_the_table_beside_the_weights(monkeypatch):
    with_host(monkeypatch, 200)
    check_fit(110, on_gpu=False)
    with pytest.raises(ConfigError, match="does not fit"):
        check_fit(98, on_gpu=False)


def test_replicas_map_the_same_tables_and_ranks_their_own():
    fd = os.memfd_create("tables")
    tables = {}
    for replica, rank in (0, 1), (0, 0), (1, 0), (1, 1):
        memory = HostMemory(fd, rank)
        tables[replica, rank] = [memory.zeros((3, 5), torch.bfloat16) for _ in range(2)]
    os.close(fd)
    for value, table in enumerate(tables[0, 0] + tables[0, 1]):
        table.fill_(value)
    assert [table.unique().item() for table in tables[1, 0] + tables[1, 1]] == [0, 1, 2, 3]


def test_a_table_that_the_host_has_no_room_for_is_refused(monkeypatch):
    with_host(monkeypatch, 1)
    with pytest.raises(ConfigError, match=r"table of 2\.00 GiB in host memory, and only 1\.00 GiB"):
        HostMemory().zeros((GIB,), torch.bfloat16)
