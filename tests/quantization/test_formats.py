"""Single matrices, against what the library that packed them makes of them."""

import itertools

import pytest
import torch

from aioinfer.errors import ConfigError
from aioinfer.kernels.quantized import dequantize, stack_experts
from aioinfer.quantization.format import Cut, Piece
from aioinfer.quantization.fp8 import Fp8, to_float8
from aioinfer.quantization.gptq import Gptq
from tests.quantization.make_samples import EXPERT, LAYER, STACKED
from tests.quantization.models import FORMATS, digest, sample_of


@pytest.mark.parametrize("format", FORMATS)
def test_every_matrix_is_bit_for_bit_its_librarys(format):
    sample = sample_of(format)
    assert LAYER.keys() <= sample.digests.keys()
    for matrix, expected in sample.digests.items():
        outputs, inputs, _ = (LAYER | STACKED | EXPERT)[matrix]
        weight = sample.read(matrix, range(outputs), Cut(range(inputs), inputs))
        assert digest(dequantize(weight)) == expected
        assert weight.nbytes < outputs * inputs * (1.13 if "fp8" in format else 0.71)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_anywhere_is_that_part_of_the_whole(format):
    sample = sample_of(format)
    whole = sample.dense("down_proj", (64, 96))
    for (top, bottom), (left, right), fixed_width in itertools.product(
        [(0, 64), (16, 48), (5, 38)],
        [(0, 48), (48, 96), (32, 64), (24, 72), (13, 91), (67, 70)],
        [False, True],
    ):
        cut = Cut(range(left, right), 96, fixed_width)
        weight = sample.read("down_proj", range(top, bottom), cut)
        if top % 8 == 0:
            assert sample.format.nbytes(bottom - top, cut) == weight.nbytes
        assert dequantize(weight)[:, : right - left].equal(whole[top:bottom, left:right])


def test_experts_with_different_orders_are_padded_alike():
    format = Gptq(v2=True, group=128, act_order=True)
    random, weights = torch.Generator().manual_seed(0), []
    for _ in range(8):
        tensors = {
            "qweight": torch.randint(2**31, (64, 8), dtype=torch.int32, generator=random),
            "qzeros": torch.randint(2**31, (4, 1), dtype=torch.int32, generator=random),
            "scales": torch.rand(4, 8, generator=random),
            "g_idx": torch.randperm(512, generator=random) // 128,
        }
        pieces = [Piece("w2", tensors, range(8))]
        cuts = Cut(range(512), 512), Cut(range(256), 512, fixed_width=True)
        weights.append([format.load(pieces, cut, torch.clone) for cut in cuts])
    wholes, padded = zip(*weights, strict=True)
    expected = dequantize(stack_experts(wholes))[..., :256]
    assert dequantize(stack_experts(padded))[..., :256].equal(expected)


def test_a_last_block_may_be_short():
    format = Fp8(group=32, block_rows=16)
    values, grid = torch.randn(40, 80).to(torch.float8_e4m3fn), torch.rand(3, 3)
    piece = Piece("m", {"weight": values, "weight_scale": grid}, range(40))
    expected = values.float() * torch.kron(grid, torch.ones(16, 32))[:40, :80]
    assert dequantize(format.load([piece], Cut(range(80), 80), torch.clone)).equal(expected)


def test_rounding_to_float8_keeps_four_bits_of_every_row():
    weight = torch.randn(6, 64) * torch.tensor([0, 1e-6, 1e-2, 1, 1e3, 1e6])[:, None]
    error = (dequantize(to_float8(weight)) - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) / 448 / 1024).all()


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("gptq-act-order", lambda groups: groups.flip(0), "order the inputs differently"),
        ("gptq-act-order", lambda groups: groups - 1, "does not fit the group_size"),
        ("gptq-act-order", lambda groups: groups + 1, "does not fit the group_size"),
        ("gptq-act-order", lambda groups: groups * 0, "does not fit the group_size"),
        ("gptq-v2", lambda groups: groups.flip(0), "Set desc_act to true"),
    ],
)
def test_a_wrong_order_is_refused(format, change, message):
    sample = sample_of(format)
    right, wrong = (sample.piece(matrix, range(32)) for matrix in ("k_proj", "v_proj"))
    wrong.tensors["g_idx"] = change(wrong.tensors["g_idx"])
    pieces = [right, wrong] if "differently" in message else [wrong]
    with pytest.raises(ConfigError, match=message):
        sample.format.load(pieces, Cut(range(64), 64), torch.clone)
