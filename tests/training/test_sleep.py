"""A rank that sleeps gives its memory back, and computes the same after it wakes."""

import gc
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from aioinfer.errors import UnavailableError
from aioinfer.machine.device import CudaDevice, Device
from aioinfer.runner import weight_memory
from tests.families import UNPADDED
from tests.kernels.driving import requests_of
from tests.kernels.replaying import PretendGpu
from tests.models.hybrid.making import make_hybrid
from tests.models.qwen4.making import make_qwen4
from tests.quantization.models import make_quantized
from tests.speculation.making import make_mtp
from tests.tiny import make_checkpoint
from tests.training.sleeping import generate, sleep, start, wake

REQUESTS = requests_of(5, 21, wanted=3)


class MovingGpu(PretendGpu):
    """Frees storage as a GPU does, so that every tensor wakes at another address, full of NaN."""

    free = CudaDevice.free
    room = float("inf")

    def reallocate(self, storage, nbytes):
        self.room -= nbytes
        if self.room < 0:
            raise torch.OutOfMemoryError("out of memory")
        CudaDevice.reallocate(self, storage, nbytes)
        storage.fill_(255)


def contents(network):
    """This reads copies, since a storage that numpy has seen can no longer be freed."""
    flat = (tensor.detach().clone().flatten() for _, tensor in network.named_tensors())
    return [each.view(torch.uint8).numpy().tobytes() for each in flat]


def resident_bytes(tensors):
    """By the kernel's own account of each page."""
    pages = 0
    with Path("/proc/self/pagemap").open("rb") as file:
        for tensor in tensors:
            first = tensor.data_ptr() // mmap.PAGESIZE
            entries = os.pread(file.fileno(), 8 * (tensor.nbytes // mmap.PAGESIZE), 8 * first)
            pages += int((np.frombuffer(entries, np.uint64) >> np.uint64(63)).sum())
    return pages * mmap.PAGESIZE


MODELS = {
    "dense, with LoRA's slots": (make_checkpoint, {"enable_lora": True}),
    "quantized experts": (lambda folder: make_quantized(folder, "awq", "mixtral"), {}),
    "hybrid": (lambda folder: make_hybrid(folder, "nemotron-3"), {}),
    "MTP": (lambda x: make_mtp(x, "qwen3.5"), {"speculative_config": {"method": "mtp"}}),
    "transformers": (lambda folder: make_checkpoint(folder, "olmo2", **UNPADDED), {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_gpus_weights_leave_it_and_come_back_elsewhere(name, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_memory, "SLAB_BYTES", 10_001)
    make, flags = MODELS[name]
    make(tmp_path)
    model = start(tmp_path, MovingGpu(), kernels="torch", dtype="float32", **flags)
    network = model.runner.model
    tensors = [tensor for _, tensor in network.named_tensors()]
    tensors += [network.adapters.values] if network.adapters else []
    weights = contents(network)
    replies = None if name == "MTP" else generate(model.runner, REQUESTS)
    for levels in [1], [2], [1, 2]:
        for level in levels:
            sleep(model, level)
        held = [tensor for tensor in tensors if tensor.untyped_storage().nbytes()]
        assert not any(tensor.untyped_storage().resizable() for tensor in held)
        assert not held or name == "transformers"  # which may leave a tensor in its file
        wake(model, level)
        assert contents(network) == weights
        assert not (network.adapters and network.adapters.values.any())
        assert replies is None or generate(model.runner, REQUESTS) == replies


def test_a_gpu_that_has_no_room_stays_asleep(tmp_path):
    make_checkpoint(tmp_path)
    model = start(tmp_path, device := MovingGpu(), kernels="torch", dtype="float32")
    network = model.runner.model
    replies = generate(model.runner, REQUESTS)
    sleep(model, 1)
    device.room = 100_000
    with pytest.raises(UnavailableError, match="device has no room"):
        wake(model, 1)
    assert not any(tensor.untyped_storage().nbytes() for _, tensor in network.named_tensors())
    device.room = float("inf")
    wake(model, 1)
    assert generate(model.runner, REQUESTS) == replies


def test_a_table_in_host_memory_stays_there(tmp_path):
    folder = make_qwen4(tmp_path / "model", "odd").folder
    model = start(folder, Device(), kernels="torch", dtype="float32")
    tables = [x for name, x in model.runner.model.named_tensors() if ".shard_0." in name]
    before = [table.clone() for table in tables]
    sleep(model, 2)
    assert before and all(map(torch.equal, tables, before))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    make_checkpoint(folder, hidden_size=256, intermediate_size=1024, head_dim=64)
    return folder


def test_a_cpu_frees_its_weights_its_cache_and_its_tapes(wide):
    model = start(wide, Device())
    replies = generate(model.runner, REQUESTS)
    tensors = [tensor for _, tensor in model.runner.model.named_tensors()]
    total = sum(tensor.nbytes for tensor in tensors)
    assert resident_bytes(tensors) > 0.9 * total
    parts = [*map(weakref.ref, (model.runner.cache.untyped_storage(), model.runner.graphs))]
    gc.freeze()  # as a server does once it has started
    try:
        sleep(model, 2)
    finally:
        gc.unfreeze()
    assert [part() for part in parts] == [None, None]
    assert resident_bytes(tensors) < 0.1 * total
    wake(model, 2)
    assert generate(model.runner, REQUESTS) == replies


def test_a_hundred_cycles_leak_nothing(wide):
    model = start(wide, Device())
    process = psutil.Process()

    def cycle(count):
        for number in range(count):
            sleep(model, 1 + number % 2)
            wake(model, 1 + number % 2)
            generate(model.runner, REQUESTS[:1])
        sleep(model, 2)
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        taken = tensors, process.num_fds(), process.memory_info().rss
        wake(model, 2)
        return taken

    sleep(model, 1)
    gc.freeze()  # or each sleep would walk all of pytest's objects
    try:
        wake(model, 1)
        tensors, fds, rss = cycle(4)
        later_tensors, later_fds, later_rss = cycle(100)
    finally:
        gc.unfreeze()
    assert later_tensors <= tensors and later_fds <= fds
    assert later_rss - rss < 32 << 20  # a leak of the weights alone would be over 200 MiB
