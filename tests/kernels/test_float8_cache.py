"""An 8-bit KV cache: its bytes against the formats' definition, and then the kernels."""

import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from tests.kernels import naive
from tests.kernels.backends import DEVICE, EVERY, on
from tests.kernels.checking import faults, shapes_for
from tests.kernels.shapes import TINY
from tests.kernels.test_attention import check

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=[E4M3, E5M2], ids=["e4m3", "e5m2"])
def float8(request):
    return request.param


@pytest.fixture
def cases(dtype, float8):
    return Cases(DEVICE, dtype, cache_dtype=float8)


def values_of(float8):
    """The finite ones from zero up, each at the index that is its byte."""
    bits, bias, count = {E4M3: (3, 7, 0x7F), E5M2: (2, 15, 0x7C)}[float8]
    byte = torch.arange(count, dtype=torch.float64)
    exponent, fraction = byte // 2**bits, byte % 2**bits / 2**bits
    return ((exponent > 0) + fraction) * 2 ** (exponent.clamp(min=1) - bias)


def nearest_bytes(x, float8):
    values = values_of(float8)
    distance = (x.abs().clamp(max=values[-1])[..., None] - values).abs()
    is_nearest = distance == distance.amin(-1, keepdim=True)
    is_even = torch.arange(len(values)) % 2 == 0
    return (2 * is_nearest + is_even).argmax(-1) + 0x80 * x.signbit()


def test_values_are_stored_as_the_nearest_finite_one(kernels, cases, dtype, float8):
    values = values_of(float8)
    ties = (values[1:] + values[:-1]) / 2
    extremes = torch.tensor([1e-30, 1.1 * values[-1], 1e30, torch.inf])
    sizes = torch.cat([values, ties, ties * 1.01, ties * 0.99, extremes])
    entries = torch.zeros(1024, dtype=dtype)
    entries[: 2 * len(sizes)] = torch.cat([sizes, -sizes])
    entries = entries.view(8, 2, 1, 64)

    batch, cache = cases.batch([(8, 8)], 1, 64, padding=1)
    wanted = cache.view(torch.uint8).cpu().long()
    wanted[batch.slot_mapping[:8].cpu()] = nearest_bytes(entries.double(), float8)
    qkv = cases.normal(9, 3, 64)
    qkv[:8, 1:] = entries[:, :, 0]
    queries = qkv[:8, :1].clone()
    assert torch.equal(kernels.rope_and_cache(qkv, batch, None, cache, None, 0.0)[:8], queries)
    assert torch.equal(cache.view(torch.uint8).cpu().long(), wanted)


@on(*EVERY, "sm_89", "sm_90-float16")
def test_every_byte_is_read_as_its_value(kernels, cases, float8):
    """With one key, attention returns its value."""
    values = values_of(float8)
    byte = torch.arange(256) % 128 % len(values)
    batch, cache = cases.batch([(1, 1)], 2, 128)
    stored = (byte + 0x80 * (torch.arange(256) // 128)).to(DEVICE, torch.uint8)
    cache.view(torch.uint8)[int(batch.slot_mapping[0]), 1] = stored.view(2, 128)
    queries = 0 * cases.normal(1, 2, 128)
    found = kernels.plan_attention(batch)(queries, cache, AttentionSpec(scale=1.0))
    assert torch.equal(naive.exact(found[0]), values[byte].view(2, 128) * torch.tensor([[1], [-1]]))


@pytest.mark.parametrize("how", [{}, {"head_dim": 96, "window": 100, "soft_cap": 1.5}], ids=str)
def test_attention(kernels, cases, how):
    check(kernels, cases, [(1, 200), (5, 30), (21, 40)], **how)


@on("sm_89", "sm_100", "sm_120")
def test_attention_on_other_cards(kernels, dtype):
    cases = Cases(DEVICE, dtype, cache_dtype=E4M3)
    check(kernels, cases, [(1, 200), (21, 400)], heads=4, kv_heads=1, head_dim=128)


@on("sm_90")
def test_the_check_at_start_uses_the_caches_type(monkeypatch, device, dtype):
    def problem(float8):
        return faults(shapes_for(TINY, {"rope_and_cache"}), device, dtype, float8)

    def always_e4m3(qkv, batch, cos_sin_cache, cache, *rest, rope=triton.rope_and_cache):
        return rope(qkv, batch, cos_sin_cache, cache.view(E4M3), *rest)

    monkeypatch.setattr(triton, "rope_and_cache", always_e4m3)
    assert problem(E4M3) == {}
    assert "differs" in problem(E5M2)["rope_and_cache"]
