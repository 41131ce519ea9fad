"""Graphs and overlapped steps, on a device that delays and replays, against plain eager steps."""

import dataclasses

import pytest
import torch

from aioinfer.machine.device import Device
from aioinfer.runner.request_states import InputBuffers
from aioinfer.specs.messages import SamplingParams
from tests.kernels.driving import GREEDY, generate, requests_of
from tests.kernels.replaying import ReplayDevice

pytestmark = pytest.mark.offline

SAMPLINGS = (GREEDY, SamplingParams(), SamplingParams(temperature=2, top_k=30, top_p=0.9))
REQUESTS = requests_of(5, 135, 1, 20, 11, samplings=SAMPLINGS)


@pytest.fixture(scope="module")
def eager(llama):
    runner = llama.start(Device(), kernels="torch")
    runner.cache.fill_(torch.nan)
    return generate(runner, REQUESTS, overlap=False), runner.cache


def replayed(llama, device, requests=REQUESTS, **settings):
    with device.active():
        runner = llama.start(device, **settings)
        return generate(runner, requests), runner


def test_replayed_steps_give_the_eager_tokens_and_cache(llama, eager):
    device = ReplayDevice()
    replies, runner = replayed(llama, device)
    assert runner.graphs.sizes == [1, 2, 4, 8, 16, 32, 40]
    assert device.replays > 10
    assert replies == eager[0]
    # Where it is NaN too: neither padding nor warm-up has written anything.
    torch.testing.assert_close(runner.cache, eager[1], rtol=1e-3, atol=1e-3, equal_nan=True)


def test_an_8_bit_cache_is_replayed(llama):
    requests = requests_of(11, 3, wanted=3)
    settings = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 4}
    right = generate(llama.start(Device(), kernels="torch", **settings), requests, overlap=False)
    device = ReplayDevice()
    assert replayed(llama, device, requests, **settings)[0] == right
    assert device.replays > 0


def test_steps_too_large_for_a_graph_mix_with_replays(llama, eager):
    device = ReplayDevice()
    with device.active():
        runner = llama.start(device, enforce_eager=True)
        runner.graphs.capture([4])
        assert generate(runner, REQUESTS) == eager[0]
    assert device.replays > 0


def test_a_frozen_python_value_is_caught(llama, monkeypatch):
    advance = InputBuffers.advance

    def advance_by_the_hosts_count(self, *args):
        [batch] = advance(self, *args)
        starts = batch.query_start_loc.clamp(max=int(self._host.query_start_loc[-1]))
        return [dataclasses.replace(batch, query_start_loc=starts)]

    requests = requests_of(3, wanted=2)
    right = generate(llama.start(Device(), kernels="torch"), requests)
    monkeypatch.setattr(InputBuffers, "advance", advance_by_the_hosts_count)
    small = {"max_num_batched_tokens": 4}
    assert replayed(llama, ReplayDevice(), requests, enforce_eager=True, **small)[0] == right
    assert replayed(llama, ReplayDevice(), requests, **small)[0] != right


def test_a_buffer_overwritten_in_flight_is_caught(llama):
    class Careless(ReplayDevice):
        def write(self, target, array):
            target.copy_(torch.from_numpy(array))

    requests, small = requests_of(3, wanted=3), {"max_num_batched_tokens": 4}
    right = replayed(llama, ReplayDevice(), requests, **small)[0]
    assert replayed(llama, Careless(), requests, **small)[0] != right


def test_reading_a_value_on_the_host_is_caught():
    with ReplayDevice().active(), pytest.raises(RuntimeError, match="meta"):
        torch.ones(1).item()
