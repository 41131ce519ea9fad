"""The C kernels that use a processor's dot products, against float64.

Each test runs on this processor's own instructions, whatever they are, and on plain C that stands
in for AVX-512 BF16 with VNNI, and for AMX.
"""

import platform
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.native import Native
from aioinfer.kernels.native.library import load_library
from aioinfer.kernels.quantized import ExpertWeights, Float8, Layout, dequantize, stack_experts
from aioinfer.kernels.selection import row_errors
from aioinfer.specs.mlp import Activation

STAND_INS = shlex.quote(f'-DSTAND_INS="{Path(__file__).with_name("stand_ins.h")}"')
TOKENS = [*range(1, 10), 16, 17, 33, 100]
LAYOUTS = [
    *(Layout("float8", group) for group in (None, 128, 32)),
    *(Layout("int4", group) for group in (None, 256, 128, 64, 16)),
    Layout("mxfp4", 32),
    Layout("nvfp4", 16),
]


@pytest.fixture(scope="module", params=["processor", "stand-ins", "stand-ins with AMX"])
def native(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "processor":
            has_amx = int("AMX" in request.param)
            flags = f"-O1 -DLANES=16 {STAND_INS} -DAMX_STANDS_IN={has_amx}"
            patch.setenv("AIOINFER_CFLAGS", flags)
            patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        native = Native(rounds_inputs=True)
    torch.set_num_threads(2)  # so that the jobs are shared out
    yield native
    torch.set_num_threads(1)


@pytest.fixture
def cases():
    return Cases(torch.device("cpu"), torch.float32, cache_dtype=torch.bfloat16)


def assert_product(found, x, weight, bias, tolerance):
    expected = F.linear(x.double(), dequantize(weight).double(), bias.double())
    assert (found - expected).abs().max() <= tolerance


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 7), (33, 64), (70, 161), (3, 5000)])
def test_a_dense_product_rounds_its_inputs_and_nothing_else(native, cases, outputs, inputs):
    weight = cases.weight(None, outputs, inputs).bfloat16()
    bias = cases.normal(outputs)
    product = native.matrix(weight, bias)
    x = cases.normal(max(TOKENS), inputs)
    whole = product(x)
    assert_product(whole, x.bfloat16() if native._c.has_bfloat16 else x, weight, bias, 1e-4)
    for tokens in TOKENS:
        assert torch.equal(product(x[-tokens:]), whole[-tokens:])


def is_staged(native, layout):
    return native._c.has_bfloat16 if layout.kind == "float8" else native._c.has_vnni


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.kind}-{layout.group}")
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 40), (70, 192), (9, 512)])
def test_a_quantized_product(native, cases, layout, outputs, inputs):
    weight = cases.quantized(layout, outputs, inputs, reordered=outputs == 70)
    bias = cases.normal(outputs)
    x = cases.normal(max(TOKENS), inputs)
    if layout.kind == "float8":  # 4-bit weights keep all but 1 / 65,534 of a chunk's largest input
        x = x.bfloat16().float()
    whole = native.multiply(x, weight, bias)
    assert_product(whole, x, weight, bias, 5e-4)
    for tokens in TOKENS:
        part = native.multiply(x[-tokens:], weight, bias)
        assert_product(part, x[-tokens:], weight, bias, 5e-4)
        if is_staged(native, layout) and inputs % 64 == 0:
            assert torch.equal(part, whole[-tokens:])


def test_every_finite_float8_value_is_decoded_exactly(native):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    values = values[values.float().isfinite()].view(2, 127)
    found = native.multiply(torch.eye(127), Float8(values, torch.ones(2, 1)), None)
    assert torch.equal(found, values.float().T)


@pytest.mark.parametrize("layout", [Layout("float8"), Layout("int4", 64), Layout("mxfp4", 32)])
def test_odd_inputs_stay_with_their_own_token(native, cases, layout):
    weight = cases.quantized(layout, 20, 256)
    x = cases.normal(5, 256).bfloat16().float()
    x[0, 130] = torch.nan
    x[1, 3] = torch.inf
    x[2] = 0
    x[3] *= 2.0**20
    found = native.multiply(x, weight, None)
    assert not found[:2].isfinite().any()
    assert not found[2].any()
    assert row_errors(found[3:], x[3:] @ dequantize(weight).T).max() < 2e-4


@pytest.mark.parametrize("layout", [None, Layout("float8"), Layout("int4", 32)])
def test_experts(native, cases, layout):
    def stack(outputs, inputs):
        weights = stack_experts([cases.weight(layout, outputs, inputs) for _ in range(5)])
        return weights if layout else weights.bfloat16()

    experts = ExpertWeights(stack(192, 160), stack(160, 96), cases.normal(5, 192), None)
    for tokens in 1, 9, 60:
        best, ids = cases.untied(tokens, 5).topk(2)
        x = cases.normal(tokens, 160)
        args = x, ids.int(), best.softmax(1), torch.arange(tokens), experts, Activation()
        assert row_errors(native.fused_moe(*args), reference.fused_moe(*args)).max() < 0.015


SPECS = {
    "plain": AttentionSpec(scale=0.125),
    "window": AttentionSpec(scale=0.125, window=70),
    "soft cap": AttentionSpec(scale=0.125, soft_cap=2.0),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(("heads", "kv_heads", "dims"), [(6, 2, 64), (1, 1, 20), (2, 1, 136)])
def test_attention_to_a_bfloat16_cache(native, cases, spec, heads, kv_heads, dims):
    batch, cache = cases.batch([(1, 200), (1, 1), (3, 65), (40, 130)], kv_heads, dims)
    queries = cases.normal(len(batch.tokens), heads, dims).bfloat16().float()
    sinks = cases.normal(heads) if spec.window else None
    found = native.plan_attention(batch)(queries, cache, spec, sinks)
    expected = reference.plan_attention(batch)(queries, cache, spec, sinks)
    # Only the softmax's weights are rounded, each by at most 1 / 256.
    assert row_errors(found, expected).max() < (5e-3 if native._c.has_bfloat16 else 1e-5)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32])
def test_attention_is_the_same_in_a_decode_and_in_any_chunk(native, cases, spec, cache_dtype):
    batch, cache = cases.batch([(150, 150)], 1, 32)
    queries = cases.normal(150, 3, 32)

    def attend(start, end):
        batch.query_start_loc[1] = end - start
        batch.seq_lens[0] = end
        return native.plan_attention(batch)(queries[start:end], cache.to(cache_dtype), spec)

    whole = attend(0, 150)
    for start, end in [(0, 1), (63, 64), (64, 65), (149, 150), (5, 66), (127, 131), (101, 150)]:
        assert torch.equal(attend(start, end), whole[start:end])


def test_keys_and_values_are_cached_as_the_nearest_bfloat16(native, cases):
    batch, cache = cases.batch([(9, 9)], 2, 24)
    qkv = cases.normal(9, 6, 24)
    qkv[0, 5, :3] = torch.tensor([torch.inf, 1 + 2**-8, 1 + 3 * 2**-8])
    native.rope_and_cache(qkv.clone(), batch, None, cache, None, 0.0)
    assert torch.equal(cache[batch.slot_mapping].flatten(1, 2), qkv[:, 2:].bfloat16())


def test_float32_rounds_nothing(cases):
    weight = cases.weight(None, 40, 64).bfloat16()
    bias = cases.normal(40)
    x = cases.normal(3, 64)
    assert_product(Native().matrix(weight, bias)(x), x, weight, bias, 1e-5)
    quantized = cases.quantized(Layout("float8"), 40, 64)
    assert_product(Native().multiply(x, quantized, bias), x, quantized, bias, 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")
def test_the_real_amx_instructions_assemble(tmp_path, monkeypatch):
    """The library is only loaded, which runs none of them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("AIOINFER_CFLAGS", "-march=sapphirerapids -O1")
    assert load_library().multiply_tiles
