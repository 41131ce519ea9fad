"""The CPU's packed float16 matrices, against float64."""

import pytest
import torch

from aioinfer.kernels.native import Native


@pytest.mark.parametrize("outputs", [1, 33, 200])
def test_float16_products(outputs):
    weight, bias = torch.randn(outputs, 77).half(), torch.randn(outputs)
    product = Native().matrix(weight, bias)
    for tokens in [*range(14), 49]:
        x = torch.randn(tokens, 77)
        expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(product(x), expected.float(), atol=1e-4, rtol=1e-5)


def test_every_float16_value_is_widened_exactly():
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None]
    found = Native().matrix(weight, None)(torch.ones(1, 1))
    torch.testing.assert_close(found, weight.float().T, atol=0, rtol=0, equal_nan=True)


def test_float32_beyond_float16s_range_saturates():
    product = Native().matrix(torch.tensor([[1e6], [-1e6], [0.5]]), None)
    assert product(torch.ones(1, 1)).tolist() == [[65504, -65504, 0.5]]
