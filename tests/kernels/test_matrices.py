"""Quantized products and experts, against float64 on weights that never went through a packer."""

import pytest
import torch
from triton.runtime import interpreter

from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import (
    ExpertWeights,
    Float8,
    dequantize,
    pack_float4,
    pack_int4,
    stack_experts,
)
from aioinfer.kernels.triton import cublas, matrices
from aioinfer.kernels.triton.tiling import Gpu
from aioinfer.mlp_specs import Activation
from tests.kernels.conftest import DEVICE, HALF, ON_GPU
from tests.kernels.naive import assert_matches, exact


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hopper(monkeypatch):
    """The interpreter otherwise takes the branches of a GPU that has no 8-bit floats."""
    if not ON_GPU:
        monkeypatch.setattr(matrices, "gpu_of", lambda device: Gpu(4, 227 << 10, 90))
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fp_to_fp", converted)


def converted(
    builder, source, kind, rounding, convert=interpreter.InterpreterBuilder.create_fp_to_fp
):
    """The interpreter's own rounding to 8 bits loses a carry, and makes 64 of 127."""
    if not kind.scalar.is_fp8():
        return convert(builder, source, kind, rounding)
    bits = torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
    return interpreter.TensorHandle(bits.numpy(), kind.scalar)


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


@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float32], ids=str)
def test_scales_keep_their_type(kernels, cases, hopper, scale_type):
    weight, meant = int4(11, 384, 128, scale_type)
    x = cases.normal(2, 384)
    assert weight.scales.dtype == scale_type
    assert_matches(kernels.multiply(x, weight, None), exact(x) @ meant.T)


def test_every_8_bit_float_is_decoded_exactly(kernels, dtype):
    values = torch.arange(256, dtype=torch.uint8)
    values = values.masked_fill(values & 127 == 127, 0).view(16, 16).view(torch.float8_e4m3fn)
    weight = Float8(values, torch.ones(16, 1)).to(DEVICE)
    found = kernels.multiply(torch.eye(16, dtype=dtype, device=DEVICE), weight, None)
    assert torch.equal(exact(found), values.double().T)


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


@pytest.mark.parametrize(("make", "group"), [(int4, 32), (reordered, 32), (mxfp4, 32), (nvfp4, 16)])
def test_a_large_step_dequantizes_4_bits_a_part_at_a_time(monkeypatch, make, group):
    monkeypatch.setattr(matrices, "multiply_tiles", None)
    monkeypatch.setattr(cublas, "SCRATCH_BYTES", 256 * 320 * 2)
    (weight, meant), cases = make(600, 288, group), Cases(DEVICE, HALF)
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


@pytest.mark.parametrize("group", [128, 384], ids=["blocks", "rows"])
def test_a_large_step_in_8_bits_goes_through_torch(monkeypatch, hopper, group):
    (weight, meant), cases = float8(48, 384, group), Cases(DEVICE, HALF)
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


@pytest.mark.parametrize("group", [128, 256])
def test_many_tokens_are_rounded_to_8_bits_each_by_its_own_scale(hopper, group):
    torch.manual_seed(0)
    (weight, meant), cases = float8(48, 256, group), Cases(DEVICE, HALF)
    sizes = 2.0 ** (torch.arange(70, device=DEVICE)[:, None] % 14 - 4).to(HALF)
    x = cases.coarse(70, 256)
    x[5] = 0
    assert_matches(triton.multiply(x * sizes, weight, None) / sizes, exact(x) @ meant.T)

    x = cases.normal(70, 256)
    for tokens, most in (64, 0.01), (70, 0.035):
        wanted = exact(x[:tokens]) @ meant.T
        error = exact(triton.multiply(x[:tokens], weight, None)) - wanted
        assert error.norm() / wanted.norm() < most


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
        (float8, 70, 2, 1, 64, "silu", True),
        (int4, 21, 9, 2, 96, "swiglu_oai", True),
        (mxfp4, 21, 4, 2, 96, "swiglu_oai", True),
        (nvfp4, 3, 5, 2, 96, "silu", False),
        (reordered, 6, 4, 2, 64, "silu", False),
    ],
)
def test_fused_moe(kernels, cases, dtype, hopper, make, tokens, count, top_k, hidden, kind, biased):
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
