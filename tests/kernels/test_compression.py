"""Pooling tokens into a compressed cache, against the same sums over whole sequences."""

import pytest
import torch
import torch.nn.functional as F

from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes.compression import CompressShape, compressed_batch, rotations
from aioinfer.kernels.shapes.mla import latent_batch
from tests.kernels.backends import on
from tests.kernels.compiling import assert_fits, launches_of

DEEPSEEK = {"gated": True, "norm_eps": 1e-6, "rope_dim": 64, "rope_trailing": True}
POOLINGS = {
    "deepseek-4": Pooling(size=512, tokens_per_entry=4, overlap=True, **DEEPSEEK),
    "deepseek-128": Pooling(size=512, tokens_per_entry=128, **DEEPSEEK),
    "gated": Pooling(size=128, tokens_per_entry=4, gated=True),
    "mean": Pooling(size=96, tokens_per_entry=4, norm_eps=1e-6, rope_dim=48),
    "m-rope": Pooling(
        size=128, tokens_per_entry=4, norm_eps=1e-6, rope_dim=64, carries_rotation=True
    ),
}


def naive_entry(x, index, pooling, weights):
    ratio, size, channels = pooling.tokens_per_entry, pooling.size, pooling.channels
    first = index * ratio
    values, gates = [], []
    for position in range(max(0, first + ratio - pooling.span), first + ratio):
        half = size if pooling.overlap and position >= first else 0
        values.append(x[position, half : half + size])
        gate = torch.zeros(channels, device=x.device)
        if pooling.gated:
            gate = x[position, channels : 2 * channels] + weights.position_bias[position % ratio]
        gates.append(gate[half : half + size])
    entry = (torch.stack(values) * torch.stack(gates).softmax(0)).sum(0)
    if pooling.norm_eps:
        entry = F.rms_norm(entry, [size], weights.norm, pooling.norm_eps)
    if dims := pooling.rope_dim:
        carried = x[first, -dims:].view(2, -1)
        turn = torch.complex(*carried if pooling.carries_rotation else weights.cos_sin_cache[first])
        real, imaginary = slice(0, dims // 2), slice(dims // 2, dims)
        if pooling.rope_trailing:
            real, imaginary = slice(-dims, None, 2), slice(1 - dims, None, 2)
        turned = torch.complex(entry[real], entry[imaginary]) * turn
        entry[real], entry[imaginary] = turned.real, turned.imag
    return entry


@on("reference", "triton")
@pytest.mark.parametrize("name", POOLINGS)
def test_entries_are_pooled_from_their_tokens(kernels, cases, name):
    pooling = POOLINGS[name]
    ratio = pooling.tokens_per_entry
    length = 2 * ratio + 3
    new = length if ratio < 16 else 5
    tail_batch, slots = latent_batch(cases, [(new, length)], 2)
    batch, cache = compressed_batch(cases, [(new, length)], pooling.size, ratio)
    x = cases.normal(length + 2, pooling.width)
    tail = x.new_full((len(slots), pooling.width), torch.nan)
    tail[tail_batch.entry_slots(0, cases.ints(range(length - new)))] = x[: length - new]
    has_table = pooling.rope_dim and not pooling.carries_rotation
    weights = CompressorWeights(
        cases.normal(ratio, pooling.channels) if pooling.gated else None,
        cases.normal(pooling.size) if pooling.norm_eps else None,
        rotations(cases, length, pooling.rope_dim) if has_table else None,
    )
    expected = cache.clone()
    for index in range((length - new) // ratio, length // ratio):
        slot = batch.entry_slots(0, cases.ints([index]))
        expected[slot] = naive_entry(x, index, pooling, weights)
    kernels.compress_and_cache(x[length - new :], pooling, weights, tail_batch, tail, batch, cache)
    torch.testing.assert_close(cache, expected, atol=2e-5, rtol=1e-4, equal_nan=True)


@on("sm_90")
@pytest.mark.parametrize(
    ("name", "cache_dtype"),
    [*((name, None) for name in POOLINGS), ("deepseek-4", torch.float8_e4m3fn)],
)
def test_the_compiled_kernel_passes_its_check(kernels, device, dtype, name, cache_dtype):
    shape = CompressShape(pooling=POOLINGS[name])
    assert KernelCheck(device, dtype, cache_dtype).fault(kernels, shape) is None


@pytest.mark.offline
@pytest.mark.parametrize("name", POOLINGS)
def test_no_spills(name):
    launches = launches_of(CompressShape(pooling=POOLINGS[name]), 90)
    assert len(launches) == 2
    for launch in launches:
        assert_fits(launch)
