"""Qwen4's kernels, against plain sums, and compiled at Qwen3.8-Flash-Next's sizes."""

import pytest
import torch
import torch.nn.functional as F

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.selection import TOLERANCE, KernelCheck
from aioinfer.kernels.shapes.gated_residual import InjectAndNormShape, MixStreamsShape
from aioinfer.kernels.shapes.ngrams import NgramShape
from aioinfer.kernels.shapes.recurrence import CausalConvShape
from aioinfer.kernels.shapes.sparse_attention import NormAndRotateShape, SparseAttentionShape
from tests.kernels.backends import on
from tests.kernels.compiling import assert_fits, launches_of


def ngrams(format, longest=3, heads=16, size=160):
    return NgramShape(
        longest=longest, heads=heads, size=size, format=format, dense_dtype="bfloat16"
    )


REAL = {
    "norm": InjectAndNormShape(streams=4, size=2560),
    "mix": MixStreamsShape(streams=4, size=2560, rank=320, stride=336),
    "queries": NormAndRotateShape(heads=4, head_dim=128, rotary_dim=64),
    "wide-queries": NormAndRotateShape(heads=16, head_dim=256, rotary_dim=64),
    "conv": CausalConvShape(channels=10_240, stride=10_240, width=10),
    "attention": SparseAttentionShape(
        heads=24, kv_heads=2, head_dim=256, top_k=512, tokens_per_entry=4
    ),
    **{format: ngrams(format) for format in ("dense", "float8", "nvfp4")},
}
SMALL = {
    "norm": InjectAndNormShape(streams=3, size=72),
    "mix": MixStreamsShape(streams=3, size=40, rank=72, stride=80),
    "queries": NormAndRotateShape(heads=3, head_dim=48, rotary_dim=24),
    "conv": CausalConvShape(channels=48, stride=48, width=10),
    "attention": SparseAttentionShape(
        heads=6, kv_heads=2, head_dim=32, top_k=3, tokens_per_entry=4
    ),
    **{format: ngrams(format, 4, 6, 48) for format in ("dense", "float8", "nvfp4")},
}


def assert_close(found, expected):
    errors = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < TOLERANCE[found.dtype]


@on("reference", "triton", "sm_90")
@pytest.mark.parametrize("tokens", [3, 65])
def test_the_gated_residual(kernels, cases, tokens):
    streams, output = cases.normal(tokens, 4, 32), cases.normal(tokens, 32)
    low_rank, logits = cases.normal(tokens, 32, scale=4)[:, :28].split(24, 1)
    norm, up = cases.normal(4, 32, dtype=torch.float32), cases.normal(128, 24, scale=0.3)
    normed, total = kernels.inject_and_norm(streams, Injection(output, logits), norm, 1e-6)

    expected = streams.double() + 2 * (logits.double() / 4).sigmoid()[..., None] * output[:, None]
    assert_close(total, expected)
    expected = F.rms_norm(expected, [32], eps=1e-6) * norm
    assert_close(normed, expected)
    gates = (F.silu(low_rank.double() / 4) @ up.double().T).sigmoid().view(tokens, 4, 32)
    assert_close(kernels.mix_streams(normed, low_rank, up), (gates * expected).mean(1))


@on("reference", "triton", "sm_90")
def test_ngrams_are_hashed_within_a_text(kernels, cases, dtype):
    shape = ngrams("dense", 3, 4, 16)
    sequences = [(7, 7), (2, 9)]
    batch, hashing = shape.batch(cases, sequences, vocab_size=4), shape.hashing(cases, 37)
    table = shape.table(cases, 4 * 37)
    found = iter(kernels.embed_ngrams(batch, hashing, table, dtype))
    multipliers, primes, offsets = (each.tolist() for each in hashing[:3])
    eos = hashing.eos_token_id
    for row, (count, length) in zip(batch.rows, sequences, strict=False):
        tokens = [eos, eos, *batch.token_table[row].tolist()]
        for position in range(length - count, length):
            second_last, last, own = tokens[position : position + 3]
            bigram = own * multipliers[0] ^ last * multipliers[1]
            trigram = bigram ^ (eos if last == eos else second_last) * multipliers[2]
            hashes = zip([bigram, bigram, trigram, trigram], primes, offsets, strict=True)
            rows = [value % prime + offset for value, prime, offset in hashes]
            assert next(found).equal(table.values[rows].flatten().to(dtype))


@on("reference", "native", "sm_90")
def test_a_large_step_attends_to_the_selected_keys_alone(kernels, cases):
    """The step holds a whole prompt, a short turn, a later chunk and a decode."""
    shape = SparseAttentionShape(heads=2, kv_heads=1, head_dim=16, top_k=28, tokens_per_entry=4)
    sequences = [(120, 120), (9, 30), (4, 117), (1, 300)]
    batch, cache = cases.batch(sequences, 1, 16, padding=2)
    queries = cases.normal(len(batch.tokens), 2, 16)
    selected = cases.ints([*shape.selections(sequences), *[range(shape.width)] * 2])
    found = kernels.plan_sparse_attention(batch)(queries, cache, AttentionSpec(scale=1), selected)
    rows = batch.rows.repeat_interleave(batch.query_start_loc.diff())
    for token, row in enumerate(rows):
        positions = selected[token, selected[token] <= batch.positions[token]]
        keys, values = cache[batch.entry_slots(row, positions), :, 0].double().unbind(1)
        assert_close(found[token], (queries[token].double() @ keys.T).softmax(1) @ values)


@on("native", "triton", "sm_90", "sm_80")
@pytest.mark.parametrize("name", SMALL)
def test_each_kernel_passes_its_check(kernels, device, dtype, name):
    assert KernelCheck(device, dtype).fault(kernels, SMALL[name]) is None


@on("sm_90")
def test_sparse_attention_reads_an_8_bit_cache(kernels, device, dtype):
    assert (
        KernelCheck(device, dtype, torch.float8_e4m3fn).fault(kernels, SMALL["attention"]) is None
    )


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize("name", REAL)
def test_no_spills(name, capability):
    launches = launches_of(REAL[name], capability)
    assert launches
    for launch in launches:
        assert_fits(launch)
