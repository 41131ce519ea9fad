"""The dry run and the compiler, for each layout of weights and for published experts."""

import pytest
import torch

from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import SCRATCH_BYTES, Layout, pack_float4
from aioinfer.kernels.shapes.products import FusedMoEShape, QuantizedProductShape, RouteShape
from aioinfer.kernels.triton import cublas
from aioinfer.specs.mlp import Activation, Routing
from tests.kernels.backends import on
from tests.kernels.checking import faults
from tests.kernels.compiling import compile_launch
from tests.kernels.dry_run import GPUS, recording

pytestmark = pytest.mark.offline

FP8, FP8_BLOCKS = Layout("float8"), Layout("float8", 128)
INT4, INT4_32 = Layout("int4", 128), Layout("int4", 32)
MXFP4, NVFP4 = Layout("mxfp4", 32), Layout("nvfp4", 16)
NVFP4_INPUTS = Layout("nvfp4", 16, float4_inputs=True)
META = torch.device("meta")


def linear(layout):
    return QuantizedProductShape(layout=layout)


def experts(layout, count=128, top_k=8):
    return FusedMoEShape(experts=count, top_k=top_k, activation=Activation(), layout=layout)


GPT_OSS = FusedMoEShape(
    experts=32,
    top_k=4,
    activation=Activation("swiglu_oai"),
    layout=MXFP4,
    gate_up_bias=True,
    down_bias=True,
)
DEEPSEEK = Routing(top_k=8, scoring="sigmoid", groups=8, top_groups=4, scale=2.5)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        (80, linear(FP8_BLOCKS), torch.bfloat16),
        (80, experts(None), torch.bfloat16),
        (80, GPT_OSS, torch.bfloat16),
        (86, linear(INT4), torch.float16),
        (86, experts(FP8), torch.float16),
        (86, linear(INT4_32), torch.float32),
        (89, experts(FP8_BLOCKS), torch.bfloat16),
        (90, linear(FP8), torch.bfloat16),
        (90, linear(FP8_BLOCKS), torch.bfloat16),
        (90, experts(INT4), torch.bfloat16),
        (90, experts(FP8_BLOCKS, 256), torch.bfloat16),
        (90, GPT_OSS, torch.bfloat16),
        (90, RouteShape(experts=256, routing=DEEPSEEK, bias=True), torch.bfloat16),
        (90, RouteShape(experts=512, routing=Routing(top_k=10)), torch.bfloat16),
        (100, linear(FP8_BLOCKS), torch.bfloat16),
        (100, linear(INT4_32), torch.bfloat16),
        (100, experts(NVFP4, 512, 10), torch.bfloat16),
        (120, linear(NVFP4_INPUTS), torch.bfloat16),
    ],
)
def test_products_compile_and_fit(capability, shape, dtype):
    """In the variants of the start-up check, which has every size of tile."""
    with recording(capability) as recorder:
        list(shape.results(triton, Cases(META, dtype)))
    launches = {launch.variant: launch for launch in recorder.launches}.values()
    assert shape.kernel == "route" or {each.options.get("ROWS") for each in launches} >= {16, 64}
    for launch in launches:
        binary, rows = compile_launch(launch), launch.options.get("ROWS")
        assert binary.spilled == 0, launch.variant
        assert binary.shared_memory <= GPUS[capability].shared_memory, launch.variant
        assert "tf32" not in binary.ptx
        if launch.name != "multiply_tiles":
            continue
        if dtype != torch.float32:
            assert "cp.async.cg" in binary.ptx, "weights are not loaded ahead, 16 bytes at once"
            assert {90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma.sync") in binary.ptx
        if rows == 128 and shape.layout in (FP8, FP8_BLOCKS) and capability >= 89:
            assert "e4m3.e4m3" in binary.ptx or "kind::f8f6f4" in binary.ptx


@pytest.mark.parametrize(
    ("capability", "layout", "dtype", "outputs", "product"),
    [
        (89, FP8, torch.bfloat16, 48, "_scaled_mm"),
        (120, FP8, torch.bfloat16, 48, "_scaled_mm"),
        (80, FP8, torch.bfloat16, 48, "multiply_tiles"),
        (90, FP8, torch.float16, 48, "multiply_tiles"),
        (90, FP8, torch.bfloat16, 40, "multiply_tiles"),
        (90, FP8_BLOCKS, torch.bfloat16, 48, "_scaled_mm"),
        (90, Layout("float8", 64), torch.bfloat16, 48, "multiply_tiles"),
        (100, FP8_BLOCKS, torch.bfloat16, 48, "multiply_tiles"),
        (80, INT4, torch.float16, 40, "mm"),
        (90, NVFP4_INPUTS, torch.bfloat16, 48, "mm"),
        (100, NVFP4, torch.bfloat16, 48, "mm"),
        (100, NVFP4_INPUTS, torch.bfloat16, 40, "mm"),
        (100, NVFP4_INPUTS, torch.bfloat16, 48, "_scaled_mm_v2"),
        (120, NVFP4_INPUTS, torch.float16, 48, "_scaled_mm_v2"),
        (90, INT4, torch.float32, 48, "multiply_tiles"),
    ],
)
def test_who_multiplies_a_large_step(capability, layout, dtype, outputs, product):
    cases, products = Cases(META, dtype), {"_scaled_mm", "_scaled_mm_v2", "mm", "multiply_tiles"}
    weight, x = cases.quantized(layout, outputs, 256), cases.normal(2049, 256)
    with recording(capability) as recorder:
        recorder.strict = True
        y = triton.multiply(x, weight, None)
    assert products & {*recorder.events} == {product}
    assert (y.shape, y.dtype, y.is_contiguous()) == ((2049, outputs), dtype, True)

    with recording(capability) as recorder:
        list(QuantizedProductShape(layout=layout, outputs=outputs).results(triton, cases))
    assert product in recorder.events, "the start-up check does not cover it"


def test_a_large_weight_is_dense_only_in_parts():
    codes = torch.empty(57344, 8192, dtype=torch.uint8, device=META)  # a 70B model's gate and up
    weight = pack_float4(codes, codes[:, ::32], None)
    with recording() as recorder:
        triton.multiply(Cases(META, torch.bfloat16).normal(512, 8192), weight, None)
    scratch = {launch.args[4] for launch in recorder.launches}
    assert len(recorder.launches) == 4 and sum(each.nbytes for each in scratch) <= SCRATCH_BYTES


@on("sm_90-float16")
@pytest.mark.parametrize(
    ("shape", "module", "name"),
    [
        (linear(FP8), triton, "multiply"),
        (linear(NVFP4), triton, "multiply"),
        (linear(INT4), cublas, "multiply"),
        (experts(MXFP4, 2, 1), triton, "fused_moe"),
    ],
    ids=["float8", "nvfp4", "large-step", "experts"],
)
def test_the_start_up_check_finds_a_wrong_product(device, shape, module, name, monkeypatch):
    assert faults({shape}, device, torch.float16) == {}
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: 1.03 * right(*args))
    assert "differs" in faults({shape}, device, torch.float16)[shape.kernel]
