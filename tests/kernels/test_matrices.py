"""Quantized products and experts, against float64 on weights that never went through a packer."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from aioinfer.kernels import reference, triton
from aioinfer.kernels.quantized import (
    ExpertWeights,
    Float8,
    Layout,
    dequantize,
    pack_float4,
    pack_int4,
    stack_experts,
)
from aioinfer.kernels.shapes.products import FusedMoEShape, QuantizedProductShape
from aioinfer.kernels.triton import cublas, matrices
from aioinfer.specs.mlp import Activation
from tests.kernels.backends import COMPILED, DEVICE, ON_GPU, backend_fixture, on
from tests.kernels.checking import faults
from tests.kernels.naive import assert_matches, exact, worst_row_error

backend = backend_fixture("reference", "native", "sm_90")
WITH_FLOAT8 = ("sm_90", "sm_89", "sm_100", "sm_120")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int4(outputs, inputs, group, dtype=torch.float16, order=None):
    """Return the weight, and what it stands for."""
    columns = inputs if order is None else len(order)
    codes = torch.randint(16, (outputs, columns), dtype=torch.uint8)
    zeros = torch.randint(16, (outputs, columns // group), dtype=torch.uint8)
    scales = ((0.5 + torch.rand(zeros.shape)) / 8 / inputs**0.5).to(dtype)
    meant = torch.zeros(outputs, inputs, dtype=torch.float64)
    for column in range(columns):
        steps = codes[:, column].double() - zeros[:, column // group]
        meant[:, column if order is None else order[column]] += steps * scales[:, column // group]
    return pack_int4(codes, zeros, scales, order).to(DEVICE), meant


def reordered(outputs, inputs, group):
    """With a group more than there are inputs, as a rank's share of an act-order matrix has."""
    order = torch.cat([torch.randperm(inputs), torch.randint(inputs, (group,))])
    return int4(outputs, inputs, group, order=order)


def float8(outputs, inputs, group):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(outputs, inputs // group)) / 200 / inputs**0.5
    return Float8(values, scales).to(DEVICE), values.double() * scales.repeat_interleave(group, 1)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def mxfp4(outputs, inputs, group):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    exponents = torch.randint(-9, -5, (outputs, inputs // group))
    meant = E2M1[codes.long()] * 2.0 ** exponents.repeat_interleave(group, 1)
    return pack_float4(codes, (exponents + 127).byte(), None).to(DEVICE), meant


def nvfp4(outputs, inputs, group):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = (448 * torch.rand(outputs, inputs // group) ** 4).to(torch.float8_e4m3fn)
    row_scales = (0.5 + torch.rand(outputs)) / 800 / inputs**0.5
    meant = E2M1[codes.long()] * scales.double().repeat_interleave(group, 1) * row_scales[:, None]
    return pack_float4(codes, scales, row_scales).to(DEVICE), meant


def dense(outputs, inputs, dtype):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(DEVICE, dtype)
    return weight, exact(weight)


@pytest.mark.parametrize(
    ("make", "tokens", "outputs", "inputs", "group"),
    [
        (int4, 1, 64, 1664, 128),  # split unevenly
        (int4, 17, 75, 160, 32),
        (int4, 130, 136, 72, 72),
        (int4, 3, 9, 120, 24),
        (reordered, 5, 16, 128, 64),
        (float8, 1100, 136, 32, 32),  # a band of jobs and part of another
        (mxfp4, 1, 70, 1120, 32),
        (mxfp4, 70, 9, 96, 32),
        (mxfp4, 2, 9, 24, 8),  # a rank's cut through a group
        (nvfp4, 3, 70, 1104, 16),
        (nvfp4, 20, 9, 80, 16),
        (nvfp4, 1, 50, 208, 16),
        (int4, 1, 30, 120, 24),
        (float8, 1, 5, 30, 6),
        (float8, 2, 40, 1152, 128),
        (float8, 1, 24, 1100, 1100),
        (float8, 33, 75, 96, 48),
        (float8, 70, 136, 320, 160),
    ],
)
def test_multiply(kernels, cases, make, tokens, outputs, inputs, group):
    weight, meant = make(outputs, inputs, group)
    x, bias = cases.coarse(tokens, inputs), cases.normal(outputs) if inputs % 3 else None
    wanted = exact(x) @ meant.T + (0 if bias is None else exact(bias))
    assert_matches(kernels.multiply(x, weight, bias), wanted)


@on("reference-bfloat16", "triton", "sm_80", "sm_100", "sm_89-float16")
@pytest.mark.parametrize(
    ("make", "tokens", "inputs", "group"),
    [(int4, 17, 160, 32), (mxfp4, 70, 96, 32), (nvfp4, 3, 1104, 16), (float8, 2, 1152, 128)],
)
def test_each_format_on_other_gpus_and_in_other_types(kernels, cases, make, tokens, inputs, group):
    test_multiply(kernels, cases, make, tokens, 75, inputs, group)


@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float32], ids=str)
def test_scales_keep_their_type(kernels, cases, scale_type):
    weight, meant = int4(11, 384, 128, scale_type)
    x = cases.normal(2, 384)
    assert weight.scales.dtype == scale_type
    assert_matches(kernels.multiply(x, weight, None), exact(x) @ meant.T)


@on("reference", "native", "triton", *COMPILED, "sm_90-float16", "sm_80-float16")
def test_every_8_bit_float_is_decoded_exactly(kernels, dtype):
    values = torch.arange(256, dtype=torch.uint8)
    values = values.masked_fill(values & 127 == 127, 0).view(16, 16).view(torch.float8_e4m3fn)
    weight = Float8(values, torch.ones(16, 1)).to(DEVICE)
    found = kernels.multiply(torch.eye(16, dtype=dtype, device=DEVICE), weight, None)
    assert torch.equal(exact(found), values.double().T)


@on("reference", "native", "triton", "sm_90", "sm_80-float16")
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_every_4_bit_float_is_decoded_exactly_under_every_scale(kernels, dtype, kind):
    codes = (torch.arange(32) * 7 % 16).byte()
    if kind == "mxfp4":  # those that float16 can hold
        stored, row_scales = torch.arange(127 - 23, 127 + 14).byte(), None
        scales = 2.0 ** (stored.double() - 127)
    else:
        stored, row_scales = torch.arange(127).byte(), torch.ones(127)
        scales = stored.view(torch.float8_e4m3fn).double()
    weight = pack_float4(codes.repeat(len(stored), 1), stored[:, None], row_scales).to(DEVICE)
    found = kernels.multiply(torch.eye(32, dtype=dtype, device=DEVICE), weight, None)
    assert torch.equal(exact(found), E2M1[codes.long(), None] * scales)


@on("sm_90")
@pytest.mark.parametrize(("make", "group"), [(int4, 32), (reordered, 32), (mxfp4, 32), (nvfp4, 16)])
def test_a_large_step_dequantizes_4_bits_a_part_at_a_time(cases, monkeypatch, make, group):
    monkeypatch.setattr(matrices, "multiply_tiles", None)
    monkeypatch.setattr(cublas, "SCRATCH_BYTES", 256 * 320 * 2)
    weight, meant = make(600, 288, group)
    x, bias = cases.normal(513, 288), cases.normal(600)
    assert_matches(triton.multiply(x, weight, bias), exact(x) @ meant.T + exact(bias))


def scaled_mm(a, b, a_scales, b_scales, bias=None, out_dtype=None, use_fast_accum=False):
    """What `torch._scaled_mm` computes on a GPU, and the operands that it and cuBLAS accept."""
    (rows, inputs), outputs, groups = a.shape, b.shape[1], a_scales.shape[1]
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a.is_contiguous() and b.T.is_contiguous()
    assert a_scales.dtype == b_scales.dtype == torch.float32 and inputs % 16 == outputs % 16 == 0
    assert (a_scales.shape, b_scales.shape) == ((rows, groups), (groups, outputs))
    assert a_scales.T.is_contiguous() and b_scales.is_contiguous()
    if groups > 1:
        assert inputs == 128 * groups and rows % 4 == 0 and not use_fast_accum
    a = a.double() * a_scales.repeat_interleave(inputs // groups, 1)
    b = b.double() * b_scales.repeat_interleave(inputs // groups, 0)
    return (a @ b + (0 if bias is None else bias)).to(out_dtype)


@on("sm_90")
@pytest.mark.parametrize("group", [128, 384], ids=["blocks", "rows"])
def test_a_large_step_in_8_bits_goes_through_torch(cases, monkeypatch, group):
    weight, meant = float8(48, 384, group)
    tokens = 259 if ON_GPU else 7
    x, bias = cases.coarse(tokens, 384), cases.normal(48)
    x[1], x[2] = x[1] / 16, 0
    if group == 128:
        x[3, :128] /= 32
    if not ON_GPU:
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    elif not cublas.suits(x, weight, matrices.gpu_of(DEVICE)):
        pytest.skip("torch has no such product on this GPU")
    assert_matches(cublas.multiply(x, weight, bias), exact(x) @ meant.T + exact(bias))


@on(*WITH_FLOAT8)
@pytest.mark.parametrize("group", [128, 256])
def test_many_tokens_are_rounded_to_8_bits_each_by_its_own_scale(cases, dtype, group):
    weight, meant = float8(48, 256, group)
    sizes = 2.0 ** (torch.arange(70, device=DEVICE)[:, None] % 14 - 4).to(dtype)
    x = cases.coarse(70, 256)
    x[5] = 0
    assert_matches(triton.multiply(x * sizes, weight, None) / sizes, exact(x) @ meant.T)

    x = cases.normal(70, 256)
    for tokens, most in (64, 0.01), (70, 0.035):
        wanted = exact(x[:tokens]) @ meant.T
        error = exact(triton.multiply(x[:tokens], weight, None)) - wanted
        assert error.norm() / wanted.norm() < most


def in_tiles(scales):
    """cuBLAS's order for the scales [rows, groups] of blocks, which torch calls SWIZZLE_32_4_4."""
    padded = F.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def nvfp4_scaled_mm(a, b, a_scales, a_recipe, b_scales, b_recipe, *swizzles, output_dtype):
    """What `F.scaled_mm` computes on Blackwell, and the operands that it accepts."""
    assert (
        a.dtype == b.dtype == torch.float4_e2m1fn_x2 and a.is_contiguous() and b.T.is_contiguous()
    )
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert a_recipe == b_recipe == [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    assert swizzles == ([F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE],) * 2

    def dense(codes, scales, global_scale):
        pairs = codes.view(torch.uint8).long()
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], -1)].view(len(pairs), -1, 16)
        places = in_tiles(torch.arange(1, values[..., 0].numel() + 1).view(values.shape[:2]))
        assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, places.shape)
        assert (global_scale.dtype, global_scale.numel()) == (torch.float32, 1)
        assert not scales.float()[places == 0].any(), "cuBLAS wants the padding to be zeros"
        in_order = scales.double()[places.argsort()[-values[..., 0].numel() :]]
        return (values * in_order.view(*values.shape[:2], 1)).flatten(1) * global_scale

    return (dense(a, *a_scales) @ dense(b.T, *b_scales).T).to(output_dtype)


def rounded_to_nvfp4(x, input_scale):
    groups = exact(x).unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1, keepdim=True) / 6 / input_scale).clamp(max=448)
    steps = scales.to(torch.float8_e4m3fn).double() * input_scale
    distance = ((groups / steps).nan_to_num(0, 0, 0)[..., None].abs() - E2M1[:8]).abs()
    nearest = 2 * (distance == distance.amin(-1, keepdim=True)) + (torch.arange(8) % 2 == 0)
    return (E2M1[nearest.argmax(-1)] * groups.sign() * steps).flatten(1)


@pytest.fixture
def blackwell(kernels, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(F, "scaled_mm", nvfp4_scaled_mm)
    elif matrices.gpu_of(DEVICE).capability < 100:
        pytest.skip("this GPU has no 4-bit product")


@on("sm_100", "sm_120-float16")
def test_calibrated_nvfp4_rounds_a_large_steps_inputs_to_4_bits(cases, blackwell):
    weight, meant = nvfp4(144, 576, 16)
    meant *= weight.row_scales[0].item() / exact(weight.row_scales)[:, None]
    input_scale = weight.row_scales.new_tensor([0.0021])
    weight = replace(weight, row_scales=weight.row_scales[:1].repeat(144), input_scale=input_scale)
    x, bias = cases.normal(515, 576), cases.normal(144)
    x[1], x[2], x[3, :16] = x[1] / 512, 0, 8 * x[3, :16]  # tiny scales, none, and one too large
    x[4, 70] = torch.nan
    found = triton.multiply(x, weight, bias)

    assert found.isnan().any(1).nonzero().tolist() == [[4]] and found[4].isnan().all()
    wanted = rounded_to_nvfp4(x, 0.0021) @ meant.T + exact(bias)
    assert worst_row_error(found[5:], wanted[5:]) < 0.005
    assert worst_row_error(found[:4], wanted[:4]) < 0.005
    unrounded = exact(x[5:]) @ meant.T + exact(bias)
    assert (exact(found[5:]) - unrounded).norm() / unrounded.norm() < 0.1


@on("sm_100")
def test_the_start_up_check_covers_the_4_bit_product(device, dtype, blackwell, monkeypatch):
    shapes = {QuantizedProductShape(layout=Layout("nvfp4", 16, float4_inputs=True))}
    assert faults(shapes, device, dtype) == {}
    right = F.scaled_mm
    monkeypatch.setattr(F, "scaled_mm", lambda *args, **more: 1.05 * right(*args, **more))
    [fault] = faults(shapes, device, dtype).values()
    assert "differs" in fault


def stacks(make, count, hidden, size, gated, *more):
    for shape in ((2 if gated else 1) * size, hidden), (hidden, size):
        weights, meant = zip(*(make(*shape, *more) for _ in range(count)), strict=True)
        yield stack_experts(weights), torch.stack(meant)


def naive_moe(x, ids, weights, experts, activation):
    """One token, by `experts` in float64."""
    mixed = 0
    for expert, weight in zip(ids.tolist(), weights.tolist(), strict=True):
        gate_up, down, gate_up_bias, down_bias = (0 if t is None else t[expert] for t in experts)
        inner = reference.activate(gate_up @ x + gate_up_bias, activation)
        mixed += weight * (down @ inner + down_bias)
    return mixed


@pytest.mark.parametrize(
    ("make", "tokens", "count", "top_k", "hidden", "kind", "biased"),
    [
        (dense, 1, 12, 3, 40, "silu", False),
        (dense, 350, 3, 3, 32, "silu", False),  # each has several jobs, from two blocks of pairs
        (dense, 1, 2, 1, 1024, "swiglu_oai", True),  # split
        (dense, 2, 512, 2, 16, "relu2", False),
        (float8, 40, 5, 2, 64, "gelu_tanh", False),
        (float8, 64, 2, 1, 64, "silu", True),
        (int4, 21, 9, 2, 96, "swiglu_oai", True),
        (mxfp4, 21, 4, 2, 96, "swiglu_oai", True),
        (nvfp4, 3, 5, 2, 96, "silu", False),
        (reordered, 6, 4, 2, 64, "silu", False),
    ],
)
def test_fused_moe(kernels, cases, dtype, make, tokens, count, top_k, hidden, kind, biased):
    more, activation = dtype if make is dense else 32, Activation(kind)
    stacked, meant = zip(*stacks(make, count, hidden, 32, activation.gated, more), strict=True)
    biases = [cases.normal(*each.shape[:2]) / 2 for each in meant] if biased else []
    x = cases.coarse(tokens + 2, hidden)
    ids = cases.ints(torch.rand(tokens + 2, count).argsort()[:, :top_k].tolist())
    weights = torch.rand(ids.shape, device=DEVICE)
    x[tokens:], weights[tokens:] = torch.nan, torch.nan
    slots = cases.ints([*range(tokens), -1, -1])
    found = kernels.fused_moe(x, ids, weights, slots, ExpertWeights(*stacked, *biases), activation)

    exactly = ExpertWeights(*meant, *map(exact, biases))
    lines = zip(exact(x[:tokens]), ids, weights, strict=False)
    wanted = torch.stack([naive_moe(*line, exactly, activation) for line in lines])
    assert_matches(found[:tokens], wanted)


@on("triton", "sm_80", "sm_100")
@pytest.mark.parametrize("make", [dense, mxfp4])
def test_experts_on_other_gpus(kernels, cases, dtype, make):
    test_fused_moe(kernels, cases, dtype, make, 21, 4, 2, 96, "swiglu_oai", True)


def check_experts_in_8_bits(cases, size, group, kind):
    """One group of the activated values is 10,000 times the others, and the weights ignore it.

    A scale for the whole row would leave those others a bit or two.
    """
    activation = Activation(kind)
    gate_up, meant_up = zip(
        *(float8((1 + activation.gated) * size, 128, 128) for _ in "abc"), strict=True
    )
    down, meant_down = zip(*(float8(128, size, group) for _ in "abc"), strict=True)
    for expert in range(3):
        for first in range(0, len(gate_up[expert]), size):
            gate_up[expert].scales[first : first + 128] *= 200
            meant_up[expert][first : first + 128] *= 200
        down[expert].values.view(torch.uint8)[:, :128] = 0
        meant_down[expert][:, :128] = 0
    x, ids = cases.coarse(141, 128), cases.ints(torch.rand(141, 3).argsort()[:, :2].tolist())
    weights, slots = torch.rand(ids.shape, device=DEVICE), cases.ints([*range(140), -1])
    x[-1] = torch.nan
    experts = ExpertWeights(stack_experts(gate_up), stack_experts(down))
    found = exact(triton.fused_moe(x, ids, weights, slots, experts, activation)[:-1])

    exactly = ExpertWeights(torch.stack(meant_up), torch.stack(meant_down))
    lines = zip(exact(x[:-1]), ids, weights, strict=False)
    wanted = torch.stack([naive_moe(*line, exactly, activation) for line in lines])
    # e4m3 has three bits of mantissa: 2.7% on average, and at worst 6.25%.
    assert 0.01 < (found - wanted).norm() / wanted.norm() < 0.03
    assert worst_row_error(found, wanted) < 0.0625


@on(*WITH_FLOAT8)
def test_busy_experts_multiply_their_activated_values_in_8_bits(cases):
    check_experts_in_8_bits(cases, 384, 128, "silu")


@on("sm_90")
@pytest.mark.parametrize(("size", "group", "kind"), [(304, 304, "relu2"), (512, 256, "gelu_tanh")])
def test_activated_values_in_8_bits_with_other_scales_of_the_weights(cases, size, group, kind):
    check_experts_in_8_bits(cases, size, group, kind)


@on("sm_90")
def test_the_start_up_check_covers_the_second_product_in_8_bits(device, dtype, monkeypatch):
    layout = Layout("float8", 128)
    shapes = {FusedMoEShape(experts=2, top_k=1, activation=Activation(), layout=layout)}
    assert faults(shapes, device, dtype) == {}

    def too_large(*args, right=matrices.round_groups_to_float8):
        values, scales = right(*args)
        return values, scales.mul_(1.1)

    monkeypatch.setattr(matrices, "round_groups_to_float8", too_large)
    [fault] = faults(shapes, device, dtype).values()
    assert "differs" in fault


@pytest.mark.parametrize(
    "make", [lambda *sizes: int4(*sizes, order=torch.randperm(48)), mxfp4, nvfp4]
)
def test_a_stack_dequantizes_as_its_experts_do(make):
    weights, meant = zip(*(make(5, 48, 16) for _ in "ab"), strict=True)
    torch.testing.assert_close(exact(dequantize(stack_experts(weights))), torch.stack(meant))


@pytest.mark.parametrize("group", [32, 128, 1024])
def test_4_bits_take_little_more_than_the_smallest_checkpoint(group):
    """Which is symmetric, so that it stores codes and 16-bit scales, and no zero points."""
    assert int4(64, 1024, group)[0].nbytes <= 1.03 * 64 * (1024 / 2 + 2 * 1024 / group)


def test_unequal_groups_and_unlike_experts_are_refused():
    codes = torch.zeros(8, 32, dtype=torch.uint8)
    with pytest.raises(ValueError, match="equal groups"):
        pack_int4(codes, codes[:, :3], torch.ones(8, 3), None)
    with pytest.raises(ValueError, match="divide 32"):
        pack_float4(codes[:, :24], codes[:, :1], None)
    with pytest.raises(ValueError, match="reorder"):
        stack_experts([int4(8, 32, 32)[0], reordered(8, 32, 32)[0]])
