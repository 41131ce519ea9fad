"""Each batch-invariant kernel is right, and gives a token the same bits in steps of any shape."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace as replace_fields

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.errors import ConfigError
from aioinfer.kernels.candidates.invariant import INVARIANT_KERNELS
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import ExpertWeights, Layout, dequantize, stack_experts
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.runner.logprobs import compute_logprobs
from aioinfer.specs.mlp import Activation
from tests.kernels import naive
from tests.kernels.backends import DEVICE, backend_fixture, on
from tests.kernels.compiling import assert_fits
from tests.kernels.dry_run import recording
from tests.kernels.shapes import REAL
from tests.kernels.test_dry_run import assert_warm_up_covers_serving
from tests.kernels.test_logits_check import by_a_part, spoil_decodes

backend = backend_fixture("sm_90")

INVARIANT = SimpleNamespace(**INVARIANT_KERNELS)
CAUSAL = AttentionSpec(scale=0.2)
LAYOUTS = [None, Layout("float8"), Layout("float8", 128), Layout("int4", 128), Layout("mxfp4", 32)]


def part_of(batch, cases, first, last, length):
    """The step that computes only tokens `first` to `last` of a batch's only sequence."""
    return replace(
        batch,
        tokens=batch.tokens[first:last],
        positions=batch.positions[first:last],
        slot_mapping=batch.slot_mapping[first:last],
        query_start_loc=cases.ints([0, last - first]),
        seq_lens=cases.ints([length - len(batch.tokens) + last]),
    )


@pytest.mark.parametrize(
    ("length", "spec", "has_sinks", "cache_dtype"),
    [
        (1060, CAUSAL, False, None),
        (8250, CAUSAL, False, None),  # the stripes come round to the first lane again
        (1060, replace_fields(CAUSAL, window=100, soft_cap=20.0), True, torch.float8_e4m3fn),
    ],
)
def test_attention_in_one_prefill_in_chunks_and_in_decodes(
    length, spec, has_sinks, cache_dtype, dtype
):
    cases = Cases(DEVICE, dtype, cache_dtype=cache_dtype)
    batch, cache = cases.batch([(70, length)], kv_heads=1, head_dim=32)
    queries = cases.normal(70, 2, 32)
    sinks = cases.normal(2, dtype=torch.float32, scale=3) if has_sinks else None
    whole = INVARIANT.plan_attention(batch)(queries, cache, spec, sinks)
    naive.assert_matches(whole, naive.attention(queries, cache, batch, spec, sinks))
    for first, last in (0, 1), (1, 6), (6, 45), (45, 69), (69, 70):
        attend = INVARIANT.plan_attention(part_of(batch, cases, first, last, length))
        assert attend(queries[first:last], cache, spec, sinks).equal(whole[first:last])


@on("sm_90", "sm_80")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_product_in_every_size_of_tile(cases, layout):
    weight = cases.weight(layout, 64, 1024)
    bias = cases.normal(64)
    x = cases.normal(70, 1024)
    # In float32, a change in the order of a sum is not hidden by the rounding of the result.
    whole = INVARIANT.multiply(x, weight, bias, torch.float32)
    for rows in slice(69, 70), slice(3, 19), slice(20, 60):
        assert INVARIANT.multiply(x[rows].clone(), weight, bias, torch.float32).equal(whole[rows])
    dense = weight if layout is None else dequantize(weight, torch.float32)
    wanted = naive.exact(x) @ naive.exact(dense).T + naive.exact(bias)
    assert naive.worst_row_error(whole, wanted) < 0.01


@pytest.mark.parametrize("layout", [None, Layout("float8", 128)], ids=str)
def test_experts_alone_and_in_a_crowd(cases, layout):
    gate_up, down = (
        stack_experts([cases.weight(layout, *sizes) for _ in range(2)])
        for sizes in ((256, 1024), (1024, 128))
    )
    experts = ExpertWeights(gate_up, down, None, None)
    x = cases.normal(70, 1024)
    best, ids = cases.untied(70, 2).topk(2)
    inputs = x, ids.int(), best.float().softmax(1), cases.ints(range(70))
    whole = INVARIANT.fused_moe(*inputs, experts, Activation("silu"))
    for rows in slice(69, 70), slice(20, 50):
        own = (each[rows].clone() for each in inputs)
        assert INVARIANT.fused_moe(*own, experts, Activation("silu")).equal(whole[rows])


def test_an_adapter_alone_and_beside_others(cases):
    weights = cases.low_rank([8, 16], 16, 2048, (128,))
    ranks = cases.ints([8, 16])
    slots = cases.ints([token % 3 - 1 for token in range(260)])
    x = cases.normal(260, 2048)
    whole = torch.zeros_like(x[:, :128]).contiguous()
    INVARIANT.plan_adapters(slots, ranks)(whole, x, weights)
    few = torch.zeros_like(whole[:30])
    INVARIANT.plan_adapters(slots[:30], ranks)(few, x[:30], weights)
    assert few.equal(whole[:30]) and few[1].any()


def test_tied_alternatives_come_in_one_order_however_many_a_neighbour_wants():
    logits = (torch.arange(2 * 999, device=DEVICE).view(2, 999) * 7 % 5).float()
    tokens = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    wanted = logits.log_softmax(-1).sort(descending=True, stable=True)
    for count in 1, 3, 20, 999:
        *_, alternatives, values = compute_logprobs(logits, tokens, count, batch_invariant=True)
        assert alternatives.equal(wanted.indices[:, :count])
        torch.testing.assert_close(values, wanted.values[:, :count])


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "head_dim"),
    [(90, 64), (90, 128), (90, 256), (90, 512), (89, 128), (80, 256), (100, 128), (120, 128)],
)
def test_attention_fits_the_registers_and_shared_memory(capability, head_dim):
    shape = AttentionShape(heads=32, kv_heads=8, head_dim=head_dim, spec=CAUSAL)
    with recording(capability) as recorder:
        list(shape.results(INVARIANT, Cases(torch.device("meta"), torch.bfloat16)))
    variants = {launch.variant: launch for launch in recorder.launches}
    assert len(variants) == 3  # the tile map, the lanes and their fold
    for launch in variants.values():
        assert_fits(launch)


@pytest.mark.offline
def test_serving_needs_no_new_variant_and_keeps_its_graphs():
    flags = {"max_num_batched_tokens": 300, "max_num_seqs": 20, "max_model_len": 4096}
    assert assert_warm_up_covers_serving(next(iter(REAL.values())), batch_invariant=True, **flags)


@pytest.mark.offline
def test_a_start_refuses_the_mode_if_decodes_differ_slightly(llama, device, kernels, monkeypatch):
    flags = {"dtype": "bfloat16", "kernels": "triton", "batch_invariant": True}
    monkeypatch.setattr(KernelCheck, "fault", lambda *_: None)
    llama.start(device, **flags)
    spoil_decodes(monkeypatch, by_a_part(0.01))
    with pytest.raises(ConfigError, match="logits depend on the size of its steps"):
        llama.start(device, **flags)
