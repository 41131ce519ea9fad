"""The candidates that follow the first, and those that tuning may pick, as compiled code."""

import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.candidates import candidates_for
from aioinfer.kernels.candidates.base import Target
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.products import DenseProductShape
from aioinfer.kernels.triton import tiling
from tests.kernels import naive
from tests.kernels.backends import COMPILED, DEVICE, on

SPEC = AttentionSpec(scale=0.125)


def candidates_of(shape, dtype, cache_dtype=None):
    return candidates_for(shape, Target(triton, tiling.gpu_of(DEVICE), dtype, cache_dtype or dtype))


def assert_attends(candidate, shape, cases):
    batch, cache = cases.batch([(1, 300), (3, 40), (37, 150)], 2, shape.head_dim, padding=2)
    queries = cases.normal(len(batch.tokens), shape.heads, shape.head_dim)
    sinks = cases.normal(shape.heads, dtype=torch.float32) if shape.sinks else None
    found = candidate.function(batch)(queries, cache, shape.spec, sinks)[:-2]
    naive.assert_matches(found, naive.attention(queries, cache, batch, shape.spec, sinks))


@on(*COMPILED)
@pytest.mark.parametrize("name", ["triton with small tiles", "simple triton"])
@pytest.mark.parametrize(
    ("spec", "sinks", "cache_dtype"),
    [
        (SPEC, False, None),
        (AttentionSpec(scale=0.125, window=20, soft_cap=3.0), True, torch.float8_e4m3fn),
    ],
    ids=["plain", "every-option"],
)
def test_the_fallbacks_of_attention(dtype, name, spec, sinks, cache_dtype):
    shape = AttentionShape(heads=6, kv_heads=2, head_dim=80, spec=spec, sinks=sinks)
    ranked = candidates_of(shape, dtype, cache_dtype).ranked({})
    [candidate] = [each for each in ranked if each.name == name]
    assert_attends(candidate, shape, Cases(DEVICE, dtype, cache_dtype=cache_dtype))


@on("sm_90")
def test_a_tuned_tiling(dtype, cases):
    shape = AttentionShape(heads=6, kv_heads=2, head_dim=64, spec=SPEC)
    candidates = candidates_of(shape, dtype)
    settings = {"short": "16x32/2w/3s", "long": "64x128/4w/3s", "shares": "1", "long_shares": "6"}
    assert candidates.allows(settings)
    assert_attends(candidates.with_settings(settings), shape, cases)


@on(*COMPILED)
@pytest.mark.parametrize("tokens", [1, 40, 65])
def test_a_tuned_dense_product(dtype, cases, tokens):
    shape = DenseProductShape(outputs=80, inputs=1024, bias=True)
    multiply = candidates_of(shape, dtype).with_settings({"triton_up_to": "64"}).function
    x, weight, bias = cases.normal(tokens, 1024), cases.weight(None, 80, 1024), cases.normal(80)
    wanted = naive.exact(x) @ naive.exact(weight).T + naive.exact(bias)
    naive.assert_matches(multiply(x, weight, bias), wanted)
