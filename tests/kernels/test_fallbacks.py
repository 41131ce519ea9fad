"""Faults planted in Triton's kernels: start-up finds each, and the answers are then right."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.errors import FaultError
from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Layout
from aioinfer.kernels.selection import KERNELS, KernelCheck
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.products import QuantizedProductShape
from aioinfer.kernels.triton import attention, cublas
from aioinfer.runner.fallbacks import GRAPHS
from aioinfer.runner.startup import Startup
from aioinfer.specs.parallel import ParallelState
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.replaying import PretendGpu, ReplayDevice
from tests.lifecycle.faults import inject
from tests.models.deepseek_v4 import making as deepseek_v4
from tests.models.hybrid.glm5_next import TinyGlm
from tests.models.hybrid.making import make_hybrid
from tests.models.qwen4.making import make_qwen4
from tests.quantization.models import make_quantized
from tests.reference import greedy
from tests.servers import Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.offline

META = torch.device("meta")
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_cache_memory_bytes": 1 << 19}
MODELS = {
    "llama": lambda folder: Tiny.make(folder),
    "awq": lambda folder: Tiny.saved(folder, make_quantized(folder, "awq", "llama")),
    "sparse": lambda folder: Tiny.of_family(folder, "mixtral"),
    "latent": lambda folder: Tiny.of_family(folder, "deepseek-v3.2"),
    "recurrent": lambda folder: Tiny.saved(folder, make_hybrid(folder, "qwen3.5")),
    "qwen4": lambda folder: Tiny.saved(folder, make_qwen4(folder)),
    "deepseek-v4": lambda folder: Tiny.saved(folder, deepseek_v4.make(folder)),
    "hyper": lambda folder: Tiny.saved(folder, TinyGlm(folder).model),
}
USED_BY = {
    **dict.fromkeys(("hyper_connect", "compress_and_cache"), "hyper"),
    **dict.fromkeys(("add_rms_norm", "rope_and_cache", "plan_attention", "activate"), "llama"),
    **dict.fromkeys(("plan_adapters", "sample", "look_up"), "llama"),
    "multiply": "awq",
    **dict.fromkeys(("route", "fused_moe"), "sparse"),
    **dict.fromkeys(("rope_and_cache_latent", "plan_latent_attention", "plan_indexer"), "latent"),
    **dict.fromkeys(("plan_causal_conv1d", "plan_scan", "gated_rms_norm"), "recurrent"),
    **dict.fromkeys(("inject_and_norm", "mix_streams", "embed_ngrams"), "qwen4"),
    **dict.fromkeys(("norm_and_rotate", "plan_sparse_attention"), "qwen4"),
    **dict.fromkeys(("rope_heads", "compressed_attention"), "deepseek-v4"),
}
# No other kernel that a graph can hold does these operations' work.
COSTS_GRAPHS = {
    "fused_moe", "plan_adapters", "plan_causal_conv1d", "plan_indexer", "plan_scan",
    "rope_and_cache_latent", "plan_sparse_attention", "compressed_attention",
}  # fmt: skip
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
        if result is None:  # LoRA works in place on its first argument, the compressor on its last
            args[-1 if isinstance(args[-1], torch.Tensor) else 0].mul_(factor)
        if callable(result):
            return spoiled(result, factor)
        return tree_map_only(torch.Tensor, spoil, result)

    return run


def plant(monkeypatch, name, fault):
    """The other kernels become torch's, since the interpreter is slow."""
    for other in KERNELS:
        monkeypatch.setattr(triton, other, fault if other == name else getattr(reference, other))


def start_and_answer(tiny, device=None, **flags):
    """Check the server's answers against transformers', and return its `Fallbacks` and runner."""
    device, alone = device or PretendGpu(), ParallelState()
    config = Config(dtype="float32", **SMALL, **flags)
    startup = Startup(config, tiny.spec, alone, device, Collectives(alone, device, Progress()))
    runner, requests = startup.run(tiny.index), requests_of(5, 19, wanted=2)
    for request, reply in zip(requests, generate(runner, requests), strict=True):
        assert reply == greedy(tiny.model, request.prompt, request.wanted)
    return startup.fallbacks, runner


def chosen(fallbacks, kind):
    return {shape: name for shape, name in fallbacks.choice.names().items() if type(shape) is kind}


# The merges run only on several ranks. test_context_parallel.py has their checks.
@pytest.mark.parametrize("name", [name for name in KERNELS if not name.startswith("merge_")])
def test_a_kernel_that_is_1_percent_off_falls_back_alone(name, monkeypatch, tmp_path):
    plant(monkeypatch, name, spoiled(getattr(triton, name), 1.01))
    fallbacks, _ = start_and_answer(MODELS[USED_BY[name]](tmp_path), **FLAGS.get(name, {}))
    assert fallbacks.causes.keys() == {name} | ({GRAPHS} if name in COSTS_GRAPHS else set())
    assert "differs" in fallbacks.causes[name]


@pytest.mark.parametrize("name", ["activate", "plan_attention", "fused_moe", "plan_scan"])
def test_the_logits_show_a_fault_that_made_up_operands_do_not(name, monkeypatch, tmp_path):
    plant(monkeypatch, name, spoiled(getattr(reference, name), -1))
    monkeypatch.setattr(KernelCheck, "fault", lambda *_: None)
    fallbacks, _ = start_and_answer(MODELS[USED_BY[name]](tmp_path))
    assert fallbacks.causes.keys() - {GRAPHS} == {name}
    assert "logits differ" in fallbacks.causes[name]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its first layer has a window, and its second has none."""
    folder = tmp_path_factory.mktemp("gemma")
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    short = {"max_position_embeddings": 24}  # which shortens the start's request too
    return Tiny.saved(folder, make_checkpoint(folder, "gemma2", head_dim=16, **layers, **short))


class TestOneAttentionShape:
    def by_window(self, fallbacks):
        names = chosen(fallbacks, AttentionShape)
        return {shape.spec.window: name for shape, name in names.items()}

    def test_a_fault_in_every_tile_leaves_the_other_shape_and_the_graphs(
        self, gemma, monkeypatch, caplog
    ):
        def run(self, queries, cache, spec, *rest, right=attention.PagedAttention.run, **options):
            result = right(self, queries, cache, spec, *rest, **options)
            return result * (1.01 if spec.window else 1)

        plant(monkeypatch, "plan_attention", triton.plan_attention)
        monkeypatch.setattr(attention.PagedAttention, "run", run)
        fallbacks, runner = start_and_answer(gemma)
        assert self.by_window(fallbacks) == {8: "simple triton", None: "triton"}
        assert (list(fallbacks.causes), runner.graphs.sizes) == (["plan_attention"], [1, 2, 4, 8])
        assert "plan_attention runs as simple triton" in caplog.text

    @pytest.mark.parametrize(
        ("faults", "successor"), [(1, "triton with small tiles"), (2, "simple triton")]
    )
    def test_the_successors_run_from_graphs(self, gemma, faults, successor):
        def fault(self, kernels, shape, seed):
            is_planted = type(shape) is AttentionShape and shape.spec.window and seed < faults
            return "planted" if is_planted else None

        requests, device = requests_of(5, 11, wanted=2), ReplayDevice()
        config, alone = Config(dtype="float32", **SMALL), ParallelState()
        startup = Startup(config, gemma.spec, alone, device, Collectives(alone, device, Progress()))
        with device.active(), patch.object(KernelCheck, "fault", fault):
            replies = generate(startup.run(gemma.index), requests)
        assert self.by_window(startup.fallbacks) == {8: successor, None: "triton"}
        assert device.replays > 2
        assert replies == [greedy(gemma.model, each.prompt, each.wanted) for each in requests]

    def test_torchs_attention_can_be_asked_for(self, gemma, monkeypatch):
        plant(monkeypatch, None, None)
        fallbacks, _ = start_and_answer(gemma, attention_backend="TORCH_SDPA")
        assert self.by_window(fallbacks) == {8: "torch", None: "torch"}
        assert list(fallbacks.causes) == [GRAPHS]


def test_a_product_that_cublas_refuses_stays_with_triton_and_spares_the_others(
    monkeypatch, tmp_path
):
    tiny = MODELS["awq"](tmp_path)
    refused = 2 * tiny.spec.mlp_size

    def multiply(x, weight, bias):
        if len(weight) == refused:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return reference.multiply(x, weight, bias)

    def at_the_real_size(shape, kernels, cases):
        weight = cases.quantized(shape.layout, shape.outputs, shape.inputs)
        yield kernels.multiply(cases.normal(3, shape.inputs), weight, None)

    plant(monkeypatch, "multiply", triton.multiply)
    monkeypatch.setattr(cublas, "suits", lambda *_: True)
    monkeypatch.setattr(cublas, "multiply", multiply)
    monkeypatch.setattr(QuantizedProductShape, "results", at_the_real_size)
    fallbacks, runner = start_and_answer(tiny)
    names = chosen(fallbacks, QuantizedProductShape)
    assert {shape.outputs for shape in names if names[shape] != "triton"} == {refused}
    assert {*names.values()} == {"triton", "triton without cublas"}
    assert runner.graphs.sizes


def test_a_gpu_checks_quantized_products_at_their_real_sizes():
    sizes = set()

    def multiply(x, weight, bias):
        sizes.add((len(x), len(weight), x.shape[1]))

    shape = QuantizedProductShape(layout=Layout("float8"), outputs=6144, inputs=4096)
    list(shape.results(SimpleNamespace(multiply=multiply), Cases(META, torch.bfloat16)))
    assert any(tokens > 512 and rest == [6144, 4096] for tokens, *rest in sizes)


def test_graphs_that_replay_nothing_are_dropped(llama, monkeypatch):
    class Forgetful(PretendGpu):
        def capture(self, work):
            return lambda: None

    plant(monkeypatch, None, None)
    causes = start_and_answer(llama, Forgetful())[0].causes
    assert causes.keys() == {GRAPHS}
    # The logits are then made of what the warm-up's padding left, which may be NaN.
    assert re.match("through them, the model's logits (differ|are not finite)", causes[GRAPHS])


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
    from aioinfer.machine.device import Device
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
        assert server.log.count("activate runs as torch") == 2
        assert list(server.call("/health")[1]["fallbacks"]) == ["activate"]
        assert server.metric("aioinfer:fallback", operation="activate") == 1
