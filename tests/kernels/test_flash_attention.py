"""Our side of flash-attn-4, against a stand-in that keeps the contract which its source states.

Where the package is installed, our calls are also compiled for an H100.
"""

import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.config.attention import backend_notice, flash_attn_version
from aioinfer.kernels import flash_attention, triton
from aioinfer.kernels.candidates import candidates_for
from aioinfer.kernels.candidates.base import Target
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.attention import AttentionShape
from tests.kernels import naive
from tests.kernels.dry_run import GPUS

SPEC = AttentionSpec(scale=0.25)
SHAPE = AttentionShape(heads=32, kv_heads=8, head_dim=128, spec=SPEC)
TILE = 64  # pages of this size are read whole


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, seqused_q, seqused_k, page_table, softmax_scale, causal,
    learnable_sink, softcap,
):  # fmt: skip
    assert causal and page_table.shape[0] == len(seqused_q) == len(cu_seqlens_q) - 1
    assert {x.dtype for x in (cu_seqlens_q, seqused_q, seqused_k, page_table)} == {torch.int32}
    out, page_size, group = torch.full_like(q, torch.nan), k.shape[1], q.shape[1] // k.shape[2]
    for start, count, length, pages in zip(
        cu_seqlens_q, seqused_q, seqused_k, page_table, strict=False
    ):
        if not count:
            continue
        used = pages[: -(-length // page_size)]
        read = len(used) * page_size if page_size >= TILE else length
        keys, values = (x[used].flatten(0, 1)[:read].repeat_interleave(group, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start : start + count], keys) * softmax_scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        scores[:, torch.arange(read) > torch.arange(length - count, length)[:, None]] = -torch.inf
        total = scores.exp().sum(-1, keepdim=True)
        if learnable_sink is not None:
            total += learnable_sink.exp()[:, None, None]
        out[start : start + count] = torch.einsum("hqk,khd->qhd", scores.exp() / total, values)
    return out, None


@pytest.mark.parametrize(("block_size", "extras"), [(16, False), (128, True)])
def test_long_prefills_go_to_flash_attention_and_the_rest_to_ours(monkeypatch, block_size, extras):
    taken = []

    def spy(*args, **options):
        taken.append(options["seqused_q"].tolist())
        return flash_attn_varlen_func(*args, **options)

    monkeypatch.setattr(flash_attention, "_load", lambda: spy)
    cases = Cases(torch.device("cpu"), torch.float32)
    batch, cache = cases.batch([(1, 300), (260, 333), (20, 50)], 1, 16, block_size, padding=2)
    queries = cases.normal(len(batch.tokens), 2, 16)
    spec, sinks = (replace(SPEC, soft_cap=3.0), cases.normal(2)) if extras else (SPEC, None)
    found = flash_attention.plan_attention(batch, None)(queries, cache, spec, sinks)[:-2]
    wanted = naive.attention(queries, cache, batch, spec, sinks)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=1e-4)
    assert taken == [[0, 260, 0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "capability", "cache_dtype", "backend", "first"),
    [
        ({}, 90, torch.bfloat16, None, "flash-attn"),
        ({"head_dim": 256}, 90, torch.bfloat16, "flash_attn", "flash-attn"),
        ({}, 100, torch.bfloat16, None, "flash-attn"),
        ({}, 90, torch.bfloat16, "triton", "triton"),
        ({}, 80, torch.bfloat16, "flash_attn", "triton"),
        ({}, 90, torch.float8_e4m3fn, None, "triton"),
        ({"head_dim": 512}, 90, torch.bfloat16, None, "triton"),
        ({"spec": replace(SPEC, window=128)}, 90, torch.bfloat16, None, "triton"),
    ],
)
def test_it_comes_first_where_it_is_installed_and_fits(
    monkeypatch, changes, capability, cache_dtype, backend, first
):
    target = Target(triton, GPUS[capability], torch.bfloat16, cache_dtype, backend)
    for version, wanted in ("4.0.0", first), (None, "triton"):
        monkeypatch.setattr(flash_attention, "flash_attn_version", lambda version=version: version)
        assert candidates_for(replace(SHAPE, **changes), target).ranked({})[0].name == wanted


def test_a_backend_that_we_lack_is_a_notice():
    assert "FLASHINFER has no effect" in backend_notice("FLASHINFER")
    assert backend_notice("triton_attn") is backend_notice(None) is None
    assert (backend_notice("FLASH_ATTN") is None) == (flash_attn_version() is not None)


COMPILE = """
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from aioinfer.kernels.batch import Batch
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import flash_attention

flash_attention._load()
from flash_attn.cute.interface import _flash_attn_fwd

flash_attention.PagedAttention.run = lambda *args, output: output
flash_attention._Plan._page_table = property(lambda plan: plan._batch.block_table)
with FakeTensorMode():
    def new(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="cuda")

    for size in 256, 8192:
        batch = Batch(*[new(size)] * 3, new(256), new(257), new(256), new(256, 8192), 16)
        queries = new(size, 16, 256, dtype=torch.bfloat16)
        cache = new(1 << 22, 2, 2, 256, dtype=torch.bfloat16)
        attend = flash_attention.plan_attention(batch, None)
        output = attend(queries, cache, AttentionSpec(scale=1.0))
        assert output.shape == queries.shape
assert len(_flash_attn_fwd.compile_cache.cache) == 1
"""


@pytest.mark.offline
@pytest.mark.skipif(flash_attn_version() is None, reason="needs the extra aioinfer[flash-attn]")
def test_one_compiled_variant_serves_every_step():
    env = os.environ | {
        "FLASH_ATTENTION_ARCH": "sm_90",
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASH_ATTENTION_NUM_SMS": "132",
        "FLASH_ATTENTION_FAKE_TENSOR": "1",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    }
    subprocess.run([sys.executable, "-c", COMPILE], env=env, check=True)


@pytest.mark.parametrize(
    ("backend", "allowed"),
    [(None, True), ("triton", True), ("flash_attn", False), ("torch", False)],
)
def test_tiles_that_won_without_it_serve_each_backend_that_can_do_without(
    monkeypatch, backend, allowed
):
    monkeypatch.setattr(flash_attention, "flash_attn_version", lambda: "4.0.0")
    candidates = candidates_for(SHAPE, Target(triton, GPUS[90], *[torch.bfloat16] * 2, backend))
    assert candidates.allows({"flash_attn": "off", "long": "64x128/4w/3s"}) == allowed
