"""Low-rank adapters: numerics, the start-up check, a dry run, and real compiles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from aioinfer.kernels import reference, triton
from aioinfer.kernels.batch import LowRank
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.triton.tiling import Gpu
from tests.kernels import naive
from tests.kernels.backends import COMPILED, on
from tests.kernels.checking import faults, shapes_for
from tests.kernels.compiling import compile_launch
from tests.kernels.dry_run import GPUS, recording
from tests.kernels.shapes import TINY


def scattered(*counts, bare=3):
    """So many tokens for each slot, and some with no adapter."""
    slots = np.repeat(np.arange(-1, len(counts)), [bare, *counts])
    return np.random.default_rng(0).permutation(slots).tolist()


def operands(cases, slots, ranks, max_rank, inputs, parts):
    """Tokens that have no adapter, and slots that have no token, hold NaN."""
    weights = cases.low_rank(ranks, max_rank, inputs, parts)
    for slot in set(range(len(ranks))) - set(slots):
        weights.down[slot] = weights.up[slot] = torch.nan
    x = cases.normal(len(slots), inputs)
    x[cases.ints(slots) < 0] = torch.nan
    return cases.normal(len(slots), sum(parts)), x, weights


def check(kernels, cases, slots, ranks, y, x, weights):
    wanted = naive.adapted(y, x, weights, slots, ranks)
    assert wanted.isfinite().all()
    kernels.plan_adapters(cases.ints(slots), cases.ints(ranks))(y, x, weights)
    naive.assert_matches(y, wanted)


# Each token's slot, each slot's rank, the highest rank, inputs, and parts.
STEPS = {
    "one token": ([2], [16] * 4, 16, 1100, (64, 16, 16)),
    "decodes": (scattered(2, 3, 0, 1, 2, 0, 0, 4), [16, 8, 16, 1, 4, 0, 3, 16], 16, 64, (96, 96)),
    "a prefill beside decodes": (scattered(1, 97, 2, 32), [8] * 4, 8, 48, (40,)),
    "whole prompts": (
        [2, -1, 0, *[1] * 130, *[-1] * 130, 1, 2, *[0] * 140],
        [3, 8, 5],
        8,
        33,
        (9, 20, 7),
    ),
    "one prompt": ([1] * 128, [4, 2], 4, 16, (16,)),
    "uneven shards": (scattered(5, 33), [5, 7], 7, 33, (131, 3, 70)),
    "sizes of one": (scattered(2), [1], 1, 1, (1, 1, 1)),
    "odd ranks": (scattered(2, 1, 3), [33, 50, 17], 50, 300, (20, 12)),
    "the highest rank": (scattered(2, 3), [512, 2], 512, 40, (24,)),
    "the most slots": (scattered(1, *[0] * 200, 2, *[0] * 53, 3), [2] * 256, 2, 16, (16,)),
    "the most jobs": (scattered(33, 1, 65, bare=0), [4] * 3, 4, 16, (16,)),
    "a long batch": (scattered(300, 40, bare=700), [4, 2], 4, 16, (16,)),
    "an empty adapter": (scattered(2, 2, 2), [4, 0, 4], 4, 16, (16,)),
    "no adapter": ([-1] * 3, [4, 4], 4, 16, (16,)),
}


@on("reference", "reference-bfloat16", "native", "triton", "sm_90")
@pytest.mark.parametrize("step", STEPS)
def test_each_token_gains_from_its_own_adapter(kernels, cases, step):
    slots, ranks, *shape = STEPS[step]
    check(kernels, cases, slots, ranks, *operands(cases, slots, ranks, *shape))


@on("sm_80", "sm_100", "sm_120")
@pytest.mark.parametrize("step", ["one token", "odd ranks"])
def test_other_cards(kernels, cases, step):
    slots, ranks, *shape = STEPS[step]
    check(kernels, cases, slots, ranks, *operands(cases, slots, ranks, *shape))


@on("reference", "native", "sm_90")
def test_one_plan_serves_many_projections_and_any_strides(kernels, cases):
    slots, ranks = [*scattered(3, 2), *[0] * 130], [4, 8]
    adapt = kernels.plan_adapters(cases.ints(slots), cases.ints(ranks))
    for inputs, parts in (24, (8, 16)), (24, (16, 8)), (40, (8, 16)), (24, (8, 16)):
        y, x, weights = operands(cases, slots, ranks, 8, inputs, parts)
        for strided in x.T.contiguous().T, torch.cat([x * torch.nan, x], 1)[:, inputs:]:
            wanted = naive.adapted(y, x, weights, slots, ranks)
            adapt(y, strided, weights)
            naive.assert_matches(y, wanted)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_adapter_or_token_harms_no_other(kernels, cases, poison):
    slots, ranks = [0, 1, 2, -1, 0, 1, 0, 2, 0], [4, 8, 2]
    y, x, weights = operands(cases, slots, ranks, 8, 40, (24, 8))
    wanted = naive.adapted(y, x, weights, slots, ranks)
    weights.down[1] = weights.up[1] = x[0] = poison
    kernels.plan_adapters(cases.ints(slots), cases.ints(ranks))(y, x, weights)
    harmed, others = [0, 1, 5], [2, 3, 4, 6, 7, 8]
    assert not y[harmed].isfinite().any()
    naive.assert_matches(y[others], wanted[others])


@on(*COMPILED)
def test_triton_reads_no_line_past_a_rank(cases):
    slots, ranks = scattered(2, 2), [3, 35]
    y, x, weights = operands(cases, slots, ranks, 128, 40, (24,))
    for slot, rank in enumerate(ranks):
        weights.down[slot, rank:] = weights.up[slot, rank:] = torch.nan
    check(triton, cases, slots, ranks, y, x, weights)


@on("triton", "sm_90")
def test_inputs_are_split_as_on_a_large_gpu(cases, monkeypatch):
    monkeypatch.setattr("aioinfer.kernels.triton.adapters.gpu_of", lambda _: Gpu(132, 0))
    slots, ranks = [0, -1, 0], [16]
    check(triton, cases, slots, ranks, *operands(cases, slots, ranks, 16, 5000, (16, 8)))


@pytest.mark.parametrize(
    ("counts", "ranks"),
    [
        ((2, 2, 2, 498, 2, 2, 2, 2), [16] * 8),
        ((16,) * 4, [8, 8, 256, 8]),
        ((4, *[0] * 30, 4), None),
    ],
    ids=["one prefill", "one high rank", "far apart"],
)
def test_torch_pads_little(counts, ranks):
    cases, ranks = Cases(torch.device("cpu"), torch.float32), ranks or [16] * len(counts)
    slots = scattered(*counts, bare=500)  # leaves no long span
    y, x, weights = operands(cases, slots, ranks, 256, 32, (32,))
    with FlopCounterMode(display=False) as counter:
        reference.plan_adapters(cases.ints(slots), cases.ints(ranks))(y, x, weights)
    needed = 2 * (32 + 32) * np.dot(counts, ranks)
    assert needed <= counter.get_total_flops() <= 1.1 * needed


@on("sm_90")
def test_the_check_at_start_finds_a_dropped_rank(device, dtype, monkeypatch):
    shapes = shapes_for(TINY, {"plan_adapters"}, max_lora_rank=40)
    assert faults(shapes, device, dtype) == {}
    plan = triton.plan_adapters
    monkeypatch.setattr(triton, "plan_adapters", lambda slots, ranks: plan(slots, ranks - 1))
    assert "differs" in faults(shapes, device, dtype)["plan_adapters"]


@on("sm_90")
def test_offsets_past_32_bits(cases):
    slots, ranks = [1, 0], [16, 16]
    y, x, weights = operands(cases, slots, ranks, 16, 64, (64,))
    table = y.new_empty(2**31 + 2**20).as_strided((2, 16, 128), (2**31, 128, 1))
    down, up = table[:, :, None, :64].copy_(weights.down), table[..., 64:].copy_(weights.up)
    check(triton, cases, slots, ranks, y, x, replace(weights, down=down, up=up))


LLAMA = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14_336,) * 2), (14_336, (4096,))]


def dry_run(tokens, slots=8, rank=16, dtype=torch.bfloat16, capability=90, linears=LLAMA):
    def meta(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    table = meta(slots, rank, 3_000_008)
    with recording(capability) as recorder:
        recorder.strict = True
        adapt = triton.plan_adapters(*(meta(n, dtype=torch.int32) for n in (tokens, slots)))
        for inputs, parts in linears:
            line = -(-inputs // 8) * 8
            down = table[..., 8 : 8 + len(parts) * line].unflatten(2, (-1, line))[..., :inputs]
            weights = LowRank(down, table[..., 100_008 : 100_008 + sum(parts)], parts)
            adapt(meta(tokens, sum(parts)), meta(tokens, inputs), weights)
    return recorder


@pytest.mark.offline
@pytest.mark.parametrize(("slots", "rank"), [(1, 1), (8, 16), (256, 512)])
def test_a_projection_is_two_launches_and_no_size_needs_a_new_variant(slots, rank):
    variants = set()
    for tokens in 1, 2, 16, 17, 256, 2047, 131_072:
        recorder = dry_run(tokens, slots, rank)
        assert recorder.events == ["_group_tokens", *["_shrink", "_expand"] * 4]
        variants |= {launch.variant for launch in recorder.launches}
    assert len(variants) == 3


@pytest.mark.offline
def test_only_small_steps_are_split():
    def splits(tokens):
        return [launch.grid[1] for launch in dry_run(tokens).launches if launch.name == "_shrink"]

    assert min(splits(1)) >= 16
    assert max(splits(16_384)) == 1


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "slots", "rank", "dtype", "linears"),
    [
        *((capability, 8, 16, "bfloat16", LLAMA) for capability in (80, 86, 90, 100)),
        *((capability, 256, 512, "bfloat16", LLAMA) for capability in (80, 86, 90, 100)),
        (86, 8, 64, "float16", [(33, (131, 3, 70))]),
        (86, 8, 64, "float32", LLAMA),
    ],
)
def test_the_kernels_compile_and_fit(capability, slots, rank, dtype, linears):
    recorder = dry_run(1, slots, rank, getattr(torch, dtype), capability, linears)
    for launch in recorder.launches[:3]:
        binary, name = compile_launch(launch), launch.name
        assert binary.spilled == 0, name
        assert binary.shared_memory <= GPUS[capability].shared_memory, name
        assert "atom." not in binary.ptx and "tf32" not in binary.ptx, name
        if name != "_group_tokens" and dtype != "float32":
            assert "mma" in binary.ptx, name
        if name != "_group_tokens" and linears is LLAMA:
            assert "ld.global.b16" not in binary.ptx, f"{name} loads single values"
            assert ("cp.async.cg" if name == "_shrink" else "st.global.v4") in binary.ptx, name
