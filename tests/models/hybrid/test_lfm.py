"""LFM3 has three kinds of cache at once: full attention, a window, and a convolution's state."""

import pytest
import torch

from aioinfer.specs.parallel import ParallelState
from bench.gpu.families import spec_of
from tests import reference
from tests.kernels.compiling import assert_fits
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.dry_run import recording, start
from tests.kernels.replaying import ReplayDevice
from tests.kernels.test_families import default
from tests.models.hybrid.making import make_hybrid
from tests.models.hybrid.test_serving import NGRAM, saved, serving
from tests.models.test_parity import random_prompts

pytest.importorskip("transformers.models.lfm3")


def test_prefixes_come_back_from_the_host(tmp_path):
    sizes = "--kv-cache-memory-bytes", "200K", "--kv-offloading-size", 0.02
    prompts = random_prompts(*range(150, 158))
    with serving(saved(tmp_path, "lfm3"), *sizes, *NGRAM) as checked:
        replies = [checked.complete(prompt)[0][0] for prompt in prompts]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert checked.complete([*prompt, *reply, 1, 2])[1] >= 144
        assert checked.server.metric("aioinfer:kv_blocks_loaded_total")


@pytest.mark.offline
@pytest.mark.slow
def test_graphs_hold_tritons_kernels(tmp_path):
    tiny = Tiny.saved(tmp_path, make_hybrid(tmp_path, "lfm3"))
    requests = requests_of(11, 2, wanted=3)
    device = ReplayDevice()
    with device.active():
        runner = tiny.start(device, max_num_batched_tokens=8, kv_cache_memory_bytes=1 << 20)
        replies = generate(runner, requests)
    assert device.replays
    for request, reply in zip(requests, replies, strict=True):
        logprobs = reference.logprobs(tiny.model, [*request.prompt, *reply[:-1]])[-len(reply) :]
        chosen = logprobs[range(len(reply)), reply]
        torch.testing.assert_close(chosen, logprobs.amax(1), atol=1e-3, rtol=0)


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["lfm2", "lfm3"])
def test_the_convolution_compiles_without_spills(model_type):
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    with recording() as recorder:
        start(spec_of(default(model_type, **layers)), ParallelState(), max_model_len=4096)
    [launch] = {x.variant: x for x in recorder.launches if x.name == "_causal_conv1d"}.values()
    assert_fits(launch)
