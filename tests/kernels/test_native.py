"""How the C kernels are built and kept. Their numerics are tested with the other kernels'."""

import pytest
import torch

from aioinfer.device import Device
from aioinfer.kernels import reference
from aioinfer.kernels.native import Native
from aioinfer.kernels.native.library import load_library
from tests.kernels.driving import generate, requests_of


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_start_needs_no_compiler(cache, monkeypatch):
    load_library()
    monkeypatch.setenv("CC", "false")
    assert load_library().attend
    assert [path.suffix for path in (cache / "aioinfer").iterdir()] == [".so"]


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file, not a folder")
    assert load_library().attend


@pytest.mark.parametrize("compiler", ["false", "/no/such/cc"])
def test_without_a_compiler_torch_gives_the_same_tokens(
    llama, cache, monkeypatch, caplog, compiler
):
    requests = requests_of(5, 135, 1, 20)
    with monkeypatch.context() as patch:
        patch.setenv("CC", compiler)
        plain = llama.start(Device())
    native = llama.start(Device())
    assert plain.model.kernels is reference and isinstance(native.model.kernels, Native)
    assert "SLOWER" in caplog.text and compiler in caplog.text
    assert generate(plain, requests) == generate(native, requests)


@pytest.mark.parametrize("outputs", [1, 16, 33, 200])
@pytest.mark.parametrize("inputs", [1, 7, 1536])
def test_products_with_packed_weights(outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    product = Native().matrix(weight, bias)
    for tokens in [*range(1, 15), 100]:
        x = torch.randn(inputs, tokens).T
        expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(product(x), expected.float(), atol=1e-3, rtol=1e-5)
