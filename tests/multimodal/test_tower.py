"""The vision tower on a CPU: its work comes in slices, between which other requests are served."""

import gc
import threading
from array import array
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.machine.device import CudaDevice
from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.runner import sliced_call
from aioinfer.runner.sliced_call import SlicedCall
from aioinfer.specs.messages import Limits, StepResult
from tests.lifecycle.faults import inject
from tests.multimodal.making import SEEING, SeeingModel, picture, saved
from tests.multimodal.test_families import FLAGS, TALL, WIDE, ask, chunks_for
from tests.multimodal.test_settings import recipe_of
from tests.servers import Server, wait_for

SLICE = 1000


class Steps:
    """A scheduler whose steps are confirmed at once."""

    def __init__(self, pace=None):
        sizes = {
            "max_length": 4096,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 64,
            "block_size": 4,
        }
        limits = Limits(**sizes, blocks=4096, encoder_step_flops=SLICE)
        self.scheduler = Scheduler(limits, KVCacheManager(limits), lambda _: 0, Stats(), pace)
        self._arrivals = count()

    def add(self, flops=0, reply=1, is_whole=False, length=20):
        number = next(self._arrivals)
        crop = Crop(bytes(4), b"%d" % number, (4, 4), is_whole, flops)
        sequence = Sequence(
            tokens=array("i", [number] * length),
            max_length=length + reply,
            order=(0, number),
            media=(MediaSpan(2, 18, crop, 0),) if flops else (),
        )
        self.scheduler.add(sequence)
        return sequence

    def run(self, most):
        steps = []
        while len(steps) < most and (step := self.scheduler.schedule()):
            self.scheduler.confirm(StepResult([[1]] * step.sampled))
            steps.append(step)
        return steps


@pytest.mark.parametrize("is_whole", [False, True])
def test_streams_texts_and_small_images_are_served_during_a_large_one(is_whole):
    steps = Steps()
    stream = steps.add(reply=500)
    large, second = (steps.add(100 * SLICE, is_whole=is_whole) for _ in range(2))
    steps.run(5)
    text, small = steps.add(), steps.add(3 * SLICE, is_whole=is_whole)
    taken = steps.run(10)
    assert text.finish_reason and small.finish_reason and len(stream.tokens) == 20 + 15
    assert all(sum(x.flops or 0 for x in step.media.slices) <= 2 * SLICE for step in taken)
    steps.run(90)  # an image of its own size has not slowed the first
    assert large.finish_reason and not second.finish_reason
    steps.run(100)
    assert second.finish_reason


def test_a_long_prompt_with_an_image_is_paced_beside_a_stream():
    steps = Steps(PrefillPace(64, clock=count().__next__))  # a slow machine
    steps.add(reply=500)
    steps.run(1)
    sequence = steps.add(SLICE, length=200)
    taken = steps.run(60)
    assert sequence.finish_reason
    assert max(sum(array("i", step.counts)) for step in taken) == 1 + 4


def test_the_work_on_an_image_ends_with_its_request():
    steps = Steps()
    sequence = steps.add(100 * SLICE)
    [work] = steps.run(3)[-1].media.slices
    steps.scheduler.finish(sequence, "abort")
    [last] = steps.run(100)
    assert (last.media.freed, last.media.slices) == ([work.crop], [])


def layer(x, weight, mask):
    heads = F.linear(x, weight).view(1, len(x), 4, -1).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask, scale=0.01)


def test_one_layer_is_cut_into_slices_and_gives_the_same_result():
    x, weight, mask = torch.randn(4096, 32), torch.randn(32, 32), torch.rand(4096, 4096) < 0.5
    total, pieces = 4096 * (2 * 32 * 32 + 4 * 4096 * 32), []
    call = SlicedCall(lambda: layer(x, weight, mask), lambda: pieces.append(1))
    done = [call.advance(total / 8) or len(pieces) for _ in range(6)]
    assert done == [3, 5, 7, 9, 11, 13]
    torch.testing.assert_close(call.finish(), layer(x, weight, mask))
    assert len(pieces) == 17


def test_a_call_that_fails_or_is_dropped_leaves_no_thread():
    x = torch.ones(4096, 32)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        SlicedCall(lambda: F.linear(x, x.T), lambda: None).advance(1)
    SlicedCall(lambda: F.linear(x, x[:32]), lambda: None).advance(1)
    gc.collect()
    wait_for(lambda: all(thread.name != "encoder" for thread in threading.enumerate()))


@pytest.mark.parametrize("name", SEEING)
def test_each_tower_is_the_same_in_slices_and_costs_no_more_than_estimated(
    name, tmp_path, monkeypatch
):
    """With too low an estimate, the rest of the work would come in the last slice."""
    monkeypatch.setattr(sliced_call, "_MIN_ROWS", 2)
    model, image = SeeingModel(tmp_path, name), picture(56, 30)
    crops = recipe_of(tmp_path).apply(saved(image), "").crops
    inputs = model.inputs([image])

    def features():
        output = model.model.get_image_features(**inputs).pooler_output
        return torch.cat([each.flatten() for each in output])

    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        right = features()
    assert counter.get_total_flops() <= sum(crop.flops for crop in crops)
    pieces = []
    call = SlicedCall(features, lambda: pieces.append(1))
    call.advance(counter.get_total_flops() / 200)
    assert len(pieces) < 5
    torch.testing.assert_close(call.finish(), right, atol=1e-3, rtol=1e-3)
    assert len(pieces) > (50 if name == "gemma4-unified" else 100)  # which has no layers


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3.5", ""),
        pytest.param("gemma3", "-pp 2", marks=pytest.mark.slow),
        pytest.param("qwen3-vl", "-tp 2", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_slices_its_tower_gives_transformers_tokens(name, flags, tmp_path):
    model = SeeingModel(tmp_path, name)
    small = """
        from aioinfer.loader import memory
        memory._encoder_step_flops = lambda *_: 200_000
    """
    flags = *FLAGS, *chunks_for(name), *flags.split()
    with Server(tmp_path, *flags, env=inject(tmp_path, small)) as server:
        ask(server.ready(), model, [WIDE, TALL], n=2)
        assert server.metric("vllm:iteration_tokens_total_count") > 30


def test_a_gpu_never_attends_through_cudnn(monkeypatch):
    """cuDNN builds a plan for each new shape, and so for each new size of image."""
    cuda = MagicMock(get_device_capability=lambda _: (9, 0), mem_get_info=lambda: (0, 80 << 30))
    monkeypatch.setattr(torch, "cuda", cuda)
    torch.backends.cuda.enable_cudnn_sdp(True)
    CudaDevice(0)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
