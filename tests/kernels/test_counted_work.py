"""The work of each fast path beside that of the path it replaces, as the emulator counts it.

These are counts of what the compiled code executes, and not times. `pytest -s` prints them.
COUNTED_PROMPT=8192 counts latent attention at that length, which takes minutes.
"""

import os
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Layout, stack_experts
from aioinfer.kernels.shapes.mla import latent_batch
from aioinfer.kernels.triton import indexer, matrices
from aioinfer.kernels.triton.routing import sort_pairs
from aioinfer.kernels.triton.tiling import Tile, Tiling
from aioinfer.specs.mlp import Activation
from tests.kernels.emulator import emulating

pytestmark = pytest.mark.offline


class Work(NamedTuple):
    tensor_instructions: int
    tensor_flops: int
    bytes_read: int
    bytes_written: int


@pytest.fixture
def cases():
    return Cases(torch.device("cpu"), torch.bfloat16)


def count(label, call, capability=90, only=None):
    with emulating(capability) as gpu:
        call()
    launches = [each for each in gpu.launches if only in (None, each.name)]
    work = Work(*(sum(getattr(each, field) for each in launches) for field in Work._fields))
    print(f"\n{label}: " + ", ".join(f"{n:,} {name}" for name, n in work._asdict().items()))
    return work


def test_latent_attentions_prefill(cases):
    """One of DeepSeek's heads. Both forms' work grows in proportion to the heads."""
    tokens = int(os.environ.get("COUNTED_PROMPT", 1024))
    batch, cache = latent_batch(cases, [(tokens, tokens)], 576)
    queries, weight = cases.normal(tokens + 2, 1, 192), cases.normal(1, 256, 512) / 22

    def attend(expand):
        triton.plan_latent_attention(batch, expand=expand)(queries, cache, 0.07, 512, None, weight)

    absorbed = count("absorbed", lambda: attend(False))
    expanded = count("expanded", lambda: attend(True))
    needed = 2 * (1088 * tokens * (tokens + 64) // 2 + 512 * 256 * tokens)
    assert absorbed.tensor_flops < 1.1 * needed, "a product is done twice"
    assert expanded.tensor_flops < absorbed.tensor_flops / 2.2
    assert expanded.tensor_instructions < absorbed.tensor_instructions / 8
    assert expanded.bytes_read < absorbed.bytes_read / 2.2


def test_the_indexer(cases, monkeypatch):
    batch, cache = latent_batch(cases, [(16, 4096)], 128)
    queries, weights = cases.normal(18, 64, 128), cases.normal(18, 64, dtype=torch.float32)

    def select():
        triton.plan_indexer(batch)(queries, weights, cache, 2048)

    four = count("four tokens in a program", select, only="_score_keys")
    monkeypatch.setattr(indexer, "long_job_tokens", lambda *args: 1)
    one = count("one token in a program", select, only="_score_keys")
    assert four.tensor_instructions == one.tensor_instructions / 4
    assert four.bytes_read < one.bytes_read / 3


def test_heads_of_256(cases):
    batch, cache = cases.batch([(64, 1024)], 1, 256)
    queries, spec = cases.normal(64, 8, 256), AttentionSpec(scale=1 / 16)

    def attend(trial):
        triton.plan_attention(batch, trial)(queries, cache, spec)

    small = count("64 x 32", lambda: attend(Tiling(Tile(16, 32, 4, 5), Tile(64, 32, 8, 3), 256)))
    large = count("128 x 64", lambda: attend(None))
    assert large.tensor_instructions < small.tensor_instructions / 3
    assert large.bytes_read < small.bytes_read / 1.8


def test_fp8_experts_second_product(cases):
    """With its activation, for one of Qwen3.6-35B-A3B's experts and its share of 8,192 tokens."""
    down = stack_experts([cases.quantized(Layout("float8", 128), 2048, 512)])
    inner, activation = cases.normal(256, 1024), Activation()
    with emulating(90):
        pairs = sort_pairs(cases.ints([[0]] * 256), cases.ints(range(256)), 1)

    def multiply():
        matrices.multiply_routed(inner, down, None, pairs, activation)

    narrow = count("in 8 bits", multiply)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "_is_worth_rounding", lambda *args: False)
        wide = count("in 16 bits", multiply)
    assert narrow.tensor_instructions == wide.tensor_instructions / 2
    assert narrow.bytes_read < wide.bytes_read / 1.25


def test_what_precedes_an_nvfp4_product(cases, monkeypatch):
    """The product itself is cuBLAS's, which cannot be counted."""
    monkeypatch.setattr(F, "scaled_mm", lambda *args, **more: None)
    monkeypatch.setattr(torch, "mm", lambda *args, **more: None)
    weight = cases.quantized(Layout("nvfp4", 16, float4_inputs=True), 1024, 1024)
    x, uncalibrated = cases.normal(512, 1024), replace(weight, input_scale=None)
    wide = count("dequantizing", lambda: triton.multiply(x, uncalibrated, None), 100)
    narrow = count("repacking and rounding", lambda: triton.multiply(x, weight, None), 100)
    assert wide.bytes_written == 1024 * 1024 * 2
    assert narrow.bytes_written == (1024 + 512) * 1024 * 9 // 16
