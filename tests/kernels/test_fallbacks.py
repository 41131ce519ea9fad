"""Faults planted in Triton's kernels: start-up finds each, and the answers are then right."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from aioinfer.config import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import FaultError
from aioinfer.kernels import reference, triton
from aioinfer.kernels.selection import CAPTURABLE, KERNELS, KernelCheck
from aioinfer.parallel import ParallelState
from aioinfer.progress import Progress
from aioinfer.runner.fallbacks import GRAPHS
from aioinfer.runner.startup import Startup
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.replaying import PretendGpu
from tests.lifecycle.faults import inject
from tests.models.hybrid.making import make_hybrid
from tests.quantization.models import make_quantized
from tests.reference import greedy
from tests.servers import Server

pytestmark = pytest.mark.offline

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_cache_memory_bytes": 1 << 19}
MODELS = {
    "llama": lambda folder: Tiny.make(folder),
    "awq": lambda folder: Tiny.saved(folder, make_quantized(folder, "awq", "llama")),
    "sparse": lambda folder: Tiny.of_family(folder, "mixtral"),
    "latent": lambda folder: Tiny.of_family(folder, "deepseek-v3.2"),
    "recurrent": lambda folder: Tiny.saved(folder, make_hybrid(folder, "qwen3.5")),
}
USED_BY = {
    **dict.fromkeys(("add_rms_norm", "rope_and_cache", "plan_attention", "activate"), "llama"),
    **dict.fromkeys(("plan_adapters", "sample", "look_up"), "llama"),
    "multiply": "awq",
    **dict.fromkeys(("route", "fused_moe"), "sparse"),
    **dict.fromkeys(("rope_and_cache_latent", "plan_latent_attention", "plan_indexer"), "latent"),
    **dict.fromkeys(("plan_causal_conv1d", "plan_scan", "gated_rms_norm"), "recurrent"),
}
FLAGS = {
    "plan_adapters": {"enable_lora": True},
    "look_up": {"speculative_config": {"method": "ngram"}},
}


def spoiled(kernel, factor):
    """Its floats are off by a factor, and its integers by one."""

    def spoil(x):
        return x * factor if x.is_floating_point() else (x - 1).abs()

    def run(*args, **options):
        result = kernel(*args, **options)
        if result is None:  # it works in place
            args[0].mul_(factor)
        if callable(result):
            return spoiled(result, factor)
        return tree_map_only(torch.Tensor, spoil, result)

    return run


def plant(monkeypatch, name, fault):
    """The other kernels become torch's, since the interpreter is slow."""
    for other in KERNELS:
        monkeypatch.setattr(triton, other, fault if other == name else getattr(reference, other))


def start_and_answer(tiny, device=None, **flags):
    """Return what fell back."""
    device, alone = device or PretendGpu(), ParallelState()
    config, peers = (
        Config(dtype="float32", **SMALL, **flags),
        Collectives(alone, device, Progress()),
    )
    startup = Startup(config, tiny.spec, alone, device, peers)
    requests = requests_of(5, 19, wanted=2)
    for request, reply in zip(requests, generate(startup.run(tiny.index), requests), strict=True):
        assert reply == greedy(tiny.model, request.prompt, request.wanted)
    return startup.fallbacks.causes


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_is_1_percent_off_falls_back_alone(name, monkeypatch, tmp_path):
    plant(monkeypatch, name, spoiled(getattr(triton, name), 1.01))
    causes = start_and_answer(MODELS[USED_BY[name]](tmp_path), **FLAGS.get(name, {}))
    assert causes.keys() == {name} | (set() if name in CAPTURABLE else {GRAPHS})
    assert "differs" in causes[name]


@pytest.mark.parametrize("name", ["activate", "plan_attention", "fused_moe", "plan_scan"])
def test_the_logits_show_a_fault_that_made_up_operands_do_not(name, monkeypatch, tmp_path):
    plant(monkeypatch, name, spoiled(getattr(reference, name), -1))
    monkeypatch.setattr(KernelCheck, "faults", lambda *_: {})
    causes = start_and_answer(MODELS[USED_BY[name]](tmp_path))
    assert causes.keys() - {GRAPHS} == {name}
    assert "logits differ" in causes[name]


def test_graphs_that_replay_nothing_are_dropped(llama, monkeypatch):
    class Forgetful(PretendGpu):
        def capture(self, work):
            return lambda: None

    plant(monkeypatch, None, None)
    causes = start_and_answer(llama, Forgetful())
    assert causes.keys() == {GRAPHS}
    assert "through them, the model's logits differ" in causes[GRAPHS]


def test_a_sticky_error_is_logged_and_then_ends_the_start(llama, monkeypatch, caplog):
    class Poisoned(PretendGpu):
        def synchronize(self):
            assert "illegal memory access" in caplog.text
            raise RuntimeError("CUDA error")

    def trap(*_):
        raise RuntimeError("an illegal memory access was encountered")

    plant(monkeypatch, "activate", trap)
    with pytest.raises(FaultError, match=r"activate.*illegal memory access.*--kernels torch"):
        start_and_answer(llama, Poisoned())


ON_RANK_1 = """
    from aioinfer.device import Device
    from aioinfer.kernels import reference, triton
    from aioinfer.kernels.selection import KERNELS
    Device.is_gpu = True
    for name in KERNELS:
        setattr(triton, name, getattr(reference, name))
    triton.activate = lambda *args: reference.activate(*args) * (1 + RANK / 100)
"""


def test_ranks_agree_and_the_server_says_what_fell_back(tiny, tmp_path):
    flags = [
        "-tp",
        "2",
        "--dtype",
        "float32",
        "--max-num-batched-tokens",
        "8",
        "--kv-cache-memory-bytes",
        "1M",
    ]
    with Server(tiny.folder, *flags, env=inject(tmp_path, ON_RANK_1)) as server:
        assert server.ready().tokens([1, 2, 3], max_tokens=4) == [greedy(tiny, [1, 2, 3], 4)]
        assert server.log.count("using torch's activate") == 2
        assert list(server.call("/health")[1]["fallbacks"]) == ["activate"]
        assert server.metric("aioinfer:fallback", operation="activate") == 1
