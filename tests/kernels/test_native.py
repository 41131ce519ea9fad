"""How the C kernels are built, kept and replayed. Their numerics are tested with the others'."""

import os
import platform
import shutil
from pathlib import Path

import pytest
import torch

from aioinfer.kernels import reference
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.native import Native
from aioinfer.kernels.native.binding import bind
from aioinfer.kernels.native.library import load_library
from aioinfer.kernels.native.tape import Recorder
from aioinfer.kernels.quantized import ExpertWeights, Layout
from aioinfer.kernels.selection import KernelCheck, load_native
from aioinfer.kernels.shapes.products import FusedMoEShape, QuantizedProductShape
from aioinfer.machine.device import Device
from aioinfer.models.registry import manifest_of
from aioinfer.specs.mlp import Activation
from tests.kernels.driving import Tiny, generate, requests_of
from tests.models.hybrid.making import make_hybrid


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_start_needs_no_compiler(cache, monkeypatch):
    load_library()
    monkeypatch.setenv("CC", "false")
    assert load_library().run
    assert [path.suffix for path in (cache / "aioinfer").iterdir()] == [".so"]


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file, not a folder")
    assert load_library().run


@pytest.mark.parametrize("compiler", ["false", "/no/such/cc"])
def test_without_a_compiler_torch_gives_the_same_tokens(
    llama, cache, monkeypatch, caplog, compiler
):
    requests = requests_of(5, 135, 1, 20)
    with monkeypatch.context() as patch:
        patch.setenv("CC", compiler)
        plain = llama.start(Device())
    native = llama.start(Device())
    norm = next(shape for shape in native.model.kernels if shape.kernel == "add_rms_norm")
    assert plain.model.kernels[norm] is reference
    assert isinstance(native.model.kernels[norm], Native)
    assert "SLOWER" in caplog.text and compiler in caplog.text
    assert generate(plain, requests) == generate(native, requests)


@pytest.mark.parametrize("outputs", [1, 16, 33, 200])
@pytest.mark.parametrize("inputs", [1, 7, 1536])
def test_products_with_packed_weights(outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    product = Native().matrix(weight, bias)
    for tokens in [*range(18), 32, 33, 49, 200]:
        x = torch.randn(inputs, tokens).T
        expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(product(x), expected.float(), atol=1e-3, rtol=1e-5)


def test_products_where_linux_refuses_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    assert not bind().has_amx
    test_products_with_packed_weights(33, 7)


def test_experts_in_bfloat16():
    experts = ExpertWeights(torch.randn(5, 66, 47).bfloat16(), torch.randn(5, 47, 33).bfloat16())
    for tokens in 1, 9:
        x, ids = torch.randn(tokens, 47), torch.rand(tokens, 5).argsort()[:, :2].int()
        args = x, ids, torch.rand(tokens, 2), torch.arange(tokens), experts, Activation()
        expected = reference.fused_moe(*args)
        torch.testing.assert_close(Native().fused_moe(*args), expected, atol=1e-3, rtol=1e-4)


LAYOUTS = [("float8", 128), ("int4", 128), ("int4", 16), ("mxfp4", 32), ("nvfp4", 16)]
# With the feature that a processor needs for it. Any can run AVX-512's sizes in narrower vectors.
BUILDS = [
    ("gcc", "-march=x86-64", "sse2"),
    ("gcc", "-march=x86-64-v3", "avx2"),
    ("gcc", "-march=x86-64-v4", "avx512vl"),
    ("gcc", "-march=sapphirerapids", "amx_bf16"),
    ("gcc", "-march=native -DLANES=16", "sse2"),
    ("clang", "-march=native", "sse2"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags", "feature"), BUILDS)
def test_every_instruction_set_and_compiler(cache, tmp_path, monkeypatch, compiler, flags, feature):
    if platform.machine() != "x86_64" or feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {feature}")
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("AIOINFER_CFLAGS", flags)
    shapes = manifest_of(Tiny.saved(tmp_path, make_hybrid(tmp_path, "qwen3-next")).spec).kernels
    for layout in (Layout(*fields) for fields in LAYOUTS):
        shapes.add(QuantizedProductShape(layout=layout, bias=True))
        shapes.add(FusedMoEShape(experts=4, top_k=2, activation=Activation(), layout=layout))
    assert KernelCheck(Device(), torch.float32).faults(load_native(), shapes) == {}
    rounding = KernelCheck(Device(), torch.float32, torch.bfloat16, rounds_inputs=True)
    assert rounding.faults(load_native(rounds_inputs=True), shapes) == {}
    test_products_with_packed_weights(33, 1536)
    test_experts_in_bfloat16()


def test_compiler_flags_with_an_open_quote_are_named(monkeypatch):
    monkeypatch.setenv("AIOINFER_CFLAGS", "-march='native")
    with pytest.raises(OSError, match="AIOINFER_CFLAGS cannot be split"):
        Native()


def test_a_tape_makes_the_calls_again_without_the_python():
    kernels, x, weight = Native(), torch.randn(2, 16), torch.randn(16)
    output, runs = torch.empty(2, 8), []

    def work():
        runs.append(None)
        normed, _ = kernels.add_rms_norm(x * 2, None, weight, 1e-6)
        output.copy_(kernels.activate(normed.view(2, 16).add_(1), Activation()))

    replay = Recorder()(work)
    x.normal_()
    replay()
    normed = torch.nn.functional.rms_norm(x * 2, [16], weight, 1e-6) + 1
    torch.testing.assert_close(output, reference.activate(normed, Activation()))
    assert len(runs) == 1


def test_more_threads_than_cores_replay_a_tape_exactly():
    """Most of them come late to each kernel, or lose their core in the midst of it."""
    kernels = Native(rounds_inputs=True)
    cases = Cases(torch.device("cpu"), torch.float32)
    product = kernels.matrix(cases.weight(None, 512, 256).bfloat16(), None)
    x = cases.normal(9, 256)
    norm = cases.normal(256)
    output = torch.empty_like(x)

    def work():
        hidden = x
        for _ in range(30):
            normed, _ = kernels.add_rms_norm(hidden, None, norm, 1e-6)
            hidden = kernels.activate(product(normed), Activation())
        output.copy_(hidden)

    replay = Recorder()(work)
    assert len(replay.args[0]) == 2  # the calls into C as one, and the copy
    expected = output.clone()
    torch.set_num_threads(min(16, 3 * os.cpu_count()))
    try:
        for _ in range(10):
            output.zero_()
            replay()
            assert torch.equal(output, expected)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("read", [int, torch.Tensor.tolist, torch.Tensor.numpy, bool])
def test_work_that_reads_values_gets_no_tape(read):
    def work():
        read(torch.ones(1))

    assert Recorder()(work) is work
