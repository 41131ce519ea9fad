"""A value that is not finite reaches the tokens that see it, and no other, through any kernel."""

import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.mla import Parts
from aioinfer.kernels.quantized import ExpertWeights, Layout, stack_experts
from aioinfer.kernels.shapes.mla import latent_batch
from aioinfer.kernels.shapes.recurrence import ScanShape, recurrent_batch, states
from aioinfer.specs.mlp import Activation, Routing
from tests.kernels.backends import DEVICE, backend_fixture, on

backend = backend_fixture("sm_90")

E4M3 = torch.float8_e4m3fn


def assert_reaches_only(tokens, run, x, place, value=torch.nan):
    """With `value` at that `place` of x, `tokens` are not finite, and the others are unchanged."""
    clean, kept = run(), x[place].clone()
    x[place] = value
    found = run()
    x[place] = kept
    is_reached = ~found.flatten(1).isfinite().all(1)
    assert is_reached.nonzero()[:, 0].tolist() == [*tokens]
    assert torch.equal(found[~is_reached], clean[~is_reached])


@on("sm_90", "sm_80")
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
def test_attention(kernels, dtype, cache_dtype):
    cases = Cases(DEVICE, dtype, cache_dtype=cache_dtype)
    batch, cache = cases.batch([(4, 30), (40, 50), (1, 9)], 2, 16, padding=3)
    qkv = cases.normal(48, 8, 16)
    qkv[45:] = torch.nan

    def run():
        queries = kernels.rope_and_cache(qkv, batch, None, cache, None, 0.0)
        return kernels.plan_attention(batch)(queries, cache, AttentionSpec(scale=0.25))[:45]

    query, key, value = 1, 5, 7
    for token, end in (2, 4), (20, 44):  # in a short job, and in a long one
        assert_reaches_only([token], run, qkv, (token, query, 3))
        assert_reaches_only(range(token, end), run, qkv, (token, key, 3))
        assert_reaches_only(range(token, end), run, qkv, (token, value, 11))
        if cache_dtype is None:  # an 8-bit cache stores its largest value instead
            assert_reaches_only(range(token, end), run, qkv, (token, value, 3), -torch.inf)


@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=str)
def test_latent_attention(kernels, dtype, cache_dtype):
    cases = Cases(DEVICE, dtype, cache_dtype=cache_dtype)
    batch, cache = latent_batch(cases, [(12, 30), (130, 130), (1, 9)], 104)
    queries, keys, norm = cases.normal(145, 3, 32), cases.normal(145, 104), cases.normal(96)
    cos_sin_cache, weight = cases.normal(130, 2, 4, dtype=torch.float32), cases.normal(3, 64, 96)

    def run():
        parts = Parts(*queries.split([24, 8], -1)), Parts(*keys.split([96, 8], -1))
        rotated = kernels.rope_and_cache_latent(
            *parts, batch, cos_sin_cache, cache, norm, 0.1, True
        )
        return kernels.plan_latent_attention(batch)(rotated, cache, 0.02, 96, None, weight)[:143]

    for token, end in (5, 12), (80, 142):  # absorbed, and expanded
        assert_reaches_only(range(token, end), run, keys, (token, 7), torch.inf)
        assert_reaches_only(range(token, end), run, keys, (token, 100))


def test_the_indexer(kernels, cases):
    batch, cache = latent_batch(cases, [(11, 90), (9, 40)], 24)
    queries, weights = cases.normal(22, 20, 24), cases.normal(22, 20, dtype=torch.float32)
    clean = kernels.plan_indexer(batch)(queries, weights, cache, 12)[:20]
    queries[5] = weights[5] = cache[int(batch.slot_mapping[5])] = torch.nan
    found = kernels.plan_indexer(batch)(queries, weights, cache, 12)[:20]
    assert torch.equal(found[:5], clean[:5]) and torch.equal(found[11:], clean[11:])
    assert (found.diff() > 0).all() and (found <= batch.positions[:20, None]).all()


@on("sm_90", "sm_80")
@pytest.mark.parametrize("delta_rule", [True, False], ids=["deltanet", "mamba"])
def test_scans(kernels, cases, delta_rule):
    shape = ScanShape(heads=2, key_heads=1, key_dim=16, value_dim=16, delta_rule=delta_rule)
    batch, filled = recurrent_batch(cases, [(4, "own"), (70, "fresh"), (20, "own")])
    inputs, before = shape.inputs(cases, 94), states(cases, filled, 2, 16, 16, dtype=torch.float32)

    def run():
        return kernels.plan_scan(batch)(inputs, before.clone())

    for token, end in (2, 4), (25, 74):  # token by token, and within a chunk
        assert_reaches_only([token], run, inputs.queries, (token, 0, 3))
        for x in inputs.keys, inputs.values:
            assert_reaches_only(range(token, end), run, x, (token, 0, 3))
        assert_reaches_only(range(token, end), run, inputs.values, (token, 1, 3), torch.inf)
        for gate in [inputs.dt, inputs.beta][: 1 + delta_rule]:
            assert_reaches_only(range(token, end), run, gate, (token, 1))


def test_the_convolution(kernels, cases):
    batch, filled = recurrent_batch(cases, [(4, "own"), (20, "fresh")])
    x, weight = cases.normal(24, 40), cases.normal(4, 40, dtype=torch.float32)
    before = states(cases, filled, 3, 40)

    def run():
        return kernels.plan_causal_conv1d(batch)(x, weight, None, before.clone())

    assert_reaches_only([2, 3], run, x, (2, 7))
    assert_reaches_only(range(10, 14), run, x, (10, 7))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_experts_in_8_bits(kernels, cases, value):
    def stack(outputs):
        return stack_experts([cases.quantized(Layout("float8"), outputs, 128) for _ in "ab"])

    experts, x, slots = ExpertWeights(stack(256), stack(128)), cases.normal(70, 128), range(70)

    def run():
        ids, weights = kernels.route(x[:, :2], Routing(top_k=2))
        return kernels.fused_moe(x, ids, weights, cases.ints(slots), experts, Activation())

    for column in 0, 50:  # the router sees the first
        assert_reaches_only([33], run, x, (33, column), value)


def test_adapters(kernels, cases):
    weights, x = cases.low_rank([8, 16], 16, 64, (32,)), cases.normal(9, 64)

    def run():
        y = torch.zeros_like(x[:, :32])
        kernels.plan_adapters(cases.ints([0, 0, 1, -1] * 2 + [0]), cases.ints([8, 16]))(
            y, x, weights
        )
        return y

    assert_reaches_only([1], run, x, (1, 5))
    assert_reaches_only([2, 6], run, weights.up, (1, 0, 0))


def test_a_norm_keeps_it_in_the_residual(kernels, cases):
    x, residual, weight = cases.normal(5, 64), cases.normal(5, 64), cases.normal(64)

    def run():
        return kernels.add_rms_norm(x.clone(), residual.clone(), weight, 0.1)[1]

    assert_reaches_only([3], run, x, (3, 5))
    assert_reaches_only([3], run, residual, (3, 5))
