import pytest
import torch

from aioinfer.specs.mlp import Activation
from tests.kernels import naive
from tests.kernels.backends import EVERY, on
from tests.kernels.naive import assert_matches, exact


@on(*EVERY, "reference-float16", "sm_90-float16", "sm_100")
@pytest.mark.parametrize(("tokens", "size"), [(1, 4096), (21, 72), (3, 3584)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_rms_norm(kernels, cases, tokens, size, adds):
    x, weight = 300 * cases.normal(tokens, size), cases.normal(size)  # squares overflow float16
    residual = cases.normal(tokens, size) if adds else None
    wanted = exact(x) + exact(residual) if adds else exact(x)
    normed, total = kernels.add_rms_norm(x, residual, weight, 0.1)
    assert_matches(total, wanted)
    assert_matches(normed, naive.rms_norm(wanted, exact(weight), 0.1))


def test_a_norm_of_tiny_values_depends_on_eps(kernels, cases):
    x, weight = 0.01 * cases.normal(2, 64), cases.normal(64)
    normed, _ = kernels.add_rms_norm(x, None, weight, 1e-4)
    assert_matches(normed, naive.rms_norm(exact(x), exact(weight), 1e-4))


@on(*EVERY, "reference-float16", "sm_90-float16")
def test_a_float32_weight_is_not_rounded_first(kernels, cases, dtype):
    x = torch.ones_like(cases.normal(2, 4096))
    x[:, 1:] *= 2**-10
    weight = torch.full((4096,), 2.0**17, device=x.device)  # infinite in float16
    weight[0] = 1
    normed, _ = kernels.add_rms_norm(x, None, weight, 0.0)
    assert normed.dtype == dtype
    assert_matches(normed, naive.rms_norm(exact(x), exact(weight), 0.0))


def gelu(x):
    return x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def clamped_silu(gate, up):
    gate, up = torch.where(gate > 4, 4, gate), torch.where(up.abs() > 4, 4 * up.sign(), up)
    return gate * gate.sigmoid() * up


def swiglu_oai(gate, up):
    gate, up = torch.where(gate > 4, 4, gate), torch.where(up.abs() > 4, 4 * up.sign(), up)
    return gate / (1 + torch.exp(-1.5 * gate)) * (up + 1)


@pytest.mark.parametrize(("tokens", "size"), [(2, 1), (5, 100), (3, 2368)])
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (Activation("silu"), lambda gate, up: gate * gate.sigmoid() * up),
        (Activation("clamped_silu", limit=4), clamped_silu),
        (Activation("gelu_tanh"), lambda gate, up: gelu(gate) * up),
        (Activation("swiglu_oai", alpha=1.5, limit=4), swiglu_oai),
        (Activation("relu2"), lambda up: (up > 0) * up * up),
    ],
    ids=["silu", "clamped_silu", "gelu_tanh", "swiglu_oai", "relu2"],
)
def test_activate(kernels, cases, activation, formula, tokens, size):
    parts = 2 if activation.gated else 1
    x = 3 * cases.normal(tokens, parts * size)
    x[0, 0], x[1, 0] = -1000, 200
    assert_matches(kernels.activate(x, activation), formula(*exact(x).chunk(parts, -1)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "normed"),
    [
        (4, 2, 16, 8, None),
        (7, 1, 80, 40, "as activations"),
        (3, 3, 96, 48, None),
        (2, 1, 256, 128, "float32"),
        (3, 1, 128, 48, None),
        (2, 2, 20, 3, "float32"),
        (4, 2, 16, 0, None),
        (2, 1, 96, 0, "as activations"),
    ],
)
def test_rope_and_cache(kernels, cases, heads, kv_heads, head_dim, pairs, normed):
    batch, cache = cases.batch([(1, 40), (9, 9), (4, 21)], kv_heads, head_dim, padding=3)
    qkv = cases.normal(17, heads + 2 * kv_heads, head_dim)
    qkv[14:] = torch.nan
    angles = 3 * cases.normal(40, pairs, dtype=torch.float32)
    norm_dtype = torch.float32 if normed == "float32" else None
    qk_norm = 0.5 * cases.normal(2, head_dim, dtype=norm_dtype) if normed else None

    q, k, v = exact(qkv[:14]).clone().split([heads, kv_heads, kv_heads], 1)
    if normed:
        q, k = (naive.rms_norm(x, w, 0.1) for x, w in zip((q, k), exact(qk_norm), strict=True))
    q, k = (naive.rotate(x, exact(angles[batch.positions[:14]])) for x in (q, k))
    wanted = exact(cache)
    wanted[batch.slot_mapping[:14].cpu()] = torch.stack([k, v], 1)

    # A slot of -1 would land just before the cache.
    guarded = torch.cat([torch.ones_like(cache[:1]), cache])
    rotations = torch.stack([angles.cos(), angles.sin()], 1) if pairs else None
    queries = kernels.rope_and_cache(qkv, batch, rotations, guarded[1:], qk_norm, 0.1)
    assert queries.dtype == qkv.dtype
    assert_matches(queries[:14], q)
    assert_matches(guarded[1:], wanted)
    assert guarded[0].eq(1).all()
