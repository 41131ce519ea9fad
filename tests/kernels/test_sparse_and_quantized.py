"""The dry run, the compiler and the replay, for models with experts or with quantized weights."""

import pytest
import torch
from msgspec.structs import replace

from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.machine.device import Device
from aioinfer.quantization import QuantConfig
from aioinfer.quantization.fp8 import Fp8
from aioinfer.quantization.gptq import Gptq
from aioinfer.specs.mlp import Routing
from tests.kernels.checking import faults, shapes_for
from tests.kernels.compiling import compile_launch
from tests.kernels.driving import Tiny, generate, requests_of
from tests.kernels.dry_run import GPUS, recording
from tests.kernels.replaying import ReplayDevice
from tests.kernels.shapes import LLAMA, QWEN3_MOE, TINY
from tests.kernels.test_dry_run import assert_warm_up_covers_serving
from tests.quantization.models import make_quantized

pytestmark = pytest.mark.offline

FP8, FP8_BLOCKS = QuantConfig(Fp8()), QuantConfig(Fp8(group=128))
INT4, INT4_32 = QuantConfig(Gptq(group=128)), QuantConfig(Gptq(group=32))
FEWER_EXPERTS = replace(
    QWEN3_MOE, experts=replace(QWEN3_MOE.experts, count=16, routing=Routing(top_k=2))
)


def checked_launches(spec, capability, dtype=torch.bfloat16):
    """The self-check's, which has every size of tile."""
    with recording(capability) as recorder:
        cases = Cases(torch.device("meta"), dtype)
        for shape in shapes_for(spec, {"multiply", "route", "fused_moe"}):
            list(shape.results(triton, cases))
    return {launch.variant: launch for launch in recorder.launches}


@pytest.mark.parametrize(
    ("capability", "spec", "how", "dtype"),
    [
        (80, LLAMA, FP8_BLOCKS, torch.bfloat16),
        (80, QWEN3_MOE, None, torch.bfloat16),
        (86, LLAMA, INT4, torch.float16),
        (86, QWEN3_MOE, FP8, torch.float16),
        (86, LLAMA, INT4_32, torch.float32),
        (89, QWEN3_MOE, FP8_BLOCKS, torch.bfloat16),
        (90, LLAMA, FP8, torch.bfloat16),
        (90, QWEN3_MOE, INT4, torch.bfloat16),
        (100, LLAMA, FP8_BLOCKS, torch.bfloat16),
        (100, LLAMA, INT4_32, torch.bfloat16),
    ],
)
def test_products_compile_and_fit(capability, spec, how, dtype):
    launches = checked_launches(replace(spec, quantization=how), capability, dtype).values()
    assert {launch.options.get("ROWS") for launch in launches} >= {16, 64}
    for launch in launches:
        binary, rows = compile_launch(launch), launch.options.get("ROWS")
        assert binary.spilled == 0, launch.variant
        assert binary.shared_memory <= GPUS[capability].shared_memory, launch.variant
        assert "tf32" not in binary.ptx
        if rows and dtype != torch.float32:
            assert "cp.async.cg" in binary.ptx, "weights are not loaded ahead, 16 bytes at once"
            assert {90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma.sync") in binary.ptx
        if (
            rows == 128
            and spec is LLAMA
            and how.format.layout.kind == "float8"
            and capability >= 89
        ):
            assert "e4m3.e4m3" in binary.ptx or "kind::f8f6f4" in binary.ptx


@pytest.mark.parametrize(
    ("spec", "how"),
    [
        (QWEN3_MOE, None),
        (FEWER_EXPERTS, FP8_BLOCKS),
        (LLAMA, FP8),
        (LLAMA, QuantConfig(Gptq(group=128, act_order=True))),
    ],
    ids=["experts", "float8-experts", "float8", "int4"],
)
def test_serving_needs_no_new_variant(spec, how):
    assert_warm_up_covers_serving(replace(spec, layers=spec.layers[:1], quantization=how))


@pytest.mark.parametrize("how", [None, FP8, INT4], ids=["experts", "float8", "int4"])
def test_the_self_check_finds_a_wrong_product(how, monkeypatch):
    few = replace(QWEN3_MOE.experts, count=2, routing=Routing(top_k=1), size=16)
    name = "multiply" if how else "fused_moe"
    shapes = shapes_for(replace(TINY, quantization=how, experts=None if how else few), {name})
    assert faults(shapes, Device(), torch.float16) == {}

    right = getattr(triton, name)
    monkeypatch.setattr(triton, name, lambda *args: 1.03 * right(*args))
    assert "differs" in faults(shapes, Device(), torch.float16)[name]


@pytest.mark.parametrize("format", [None, "gptq-act-order"])
def test_replayed_experts_give_the_tokens_of_transformers(tmp_path, format):
    if format:
        tiny = Tiny.saved(tmp_path, make_quantized(tmp_path, format, "qwen2_moe"))
    else:
        tiny = Tiny.of_family(tmp_path, "qwen3-moe")
    device, requests = ReplayDevice(), requests_of(5, 19, 1, wanted=2)
    with device.active():
        replies = generate(tiny.start(device, max_num_batched_tokens=16), requests)
    assert device.replays > 2
    for request, reply in zip(requests, replies, strict=True):
        assert tiny.logits(request, reply).argmax(-1).tolist() == reply
