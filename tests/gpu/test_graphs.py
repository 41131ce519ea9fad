import numpy as np
import pytest
import torch
from triton import knobs

from aioinfer.specs.messages import SamplingParams
from tests.kernels.driving import GREEDY, Tiny, generate, requests_of, start
from tests.kernels.shapes import LLAMA

pytestmark = pytest.mark.gpu

SAMPLINGS = (GREEDY, SamplingParams(), SamplingParams(temperature=2, top_k=30, top_p=0.9))


def test_graphs_give_the_eager_tokens(tmp_path, device):
    tiny = Tiny.make(tmp_path)
    requests = requests_of(*range(1, 400, 17), wanted=20, samplings=SAMPLINGS)
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 24}
    eager = tiny.start(device, kernels="triton", enforce_eager=True, **sizes)
    graphed = tiny.start(device, kernels="triton", **sizes)
    assert graphed.graphs.sizes[-1] == 256
    graphed.cache.fill_(torch.nan)
    assert generate(graphed, requests) == generate(eager, requests, overlap=False)


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_serving_neither_compiles_nor_waits_for_the_device(device, monkeypatch, enforce_eager):
    runner = start(
        LLAMA,
        None,
        device,
        kernels="triton",
        enforce_eager=enforce_eager,
        max_num_batched_tokens=3000,
        kv_cache_memory_bytes=1 << 30,
    )
    assert bool(runner.graphs.sizes) != enforce_eager
    compiled = []
    monkeypatch.setattr(
        knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")  # waiting for an event is allowed
    try:
        for lengths in [1], [5000, 17, 300], [9] * 300:
            for samplings in SAMPLINGS[:1], SAMPLINGS[:2], SAMPLINGS:
                generate(runner, requests_of(*lengths, samplings=samplings))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


def test_a_buffer_may_change_while_its_copy_is_queued(device):
    array, copies = np.zeros(1000, np.int32), []
    torch.cuda._sleep(10**8)  # cycles
    for value in range(50):
        array[:] = value
        copies.append(device.upload(array))
    assert [int(copy.max()) for copy in device.download(copies).wait()] == list(range(50))


def test_the_device_works_after_a_failed_capture(device):
    x = torch.ones(4, device=device.id)
    x.add_(x.sum().item())
    with pytest.raises(RuntimeError, match="captur"):
        device.capture(lambda: x.sum().item())
    torch.cuda.empty_cache()
    assert x.add_(1).tolist() == [6] * 4
    device.capture(lambda: x.add_(1))()
    assert x.tolist() == [7] * 4
