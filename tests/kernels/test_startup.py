"""Choosing kernels, falling back, and sizing the KV cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from triton import knobs

from aioinfer.errors import ConfigError
from aioinfer.kernels import triton
from aioinfer.kernels.compile_cache import writable_cache
from aioinfer.kernels.selection import load_triton
from aioinfer.machine.device import Device
from aioinfer.runner.startup import Startup
from aioinfer.specs.mlp import Activation
from aioinfer.specs.parallel import ParallelState
from tests.kernels import dry_run
from tests.kernels.backends import on
from tests.kernels.checking import faults, shapes_for
from tests.kernels.driving import generate, requests_of
from tests.kernels.replaying import PretendGpu
from tests.kernels.shapes import LLAMA, TINY, rope, spec

REQUESTS = requests_of(5, 12, wanted=2)
SMALL = {"max_num_batched_tokens": 8}


@on("sm_90")
def test_sound_kernels_pass_their_check(device, dtype):
    shape = spec(3000, 2560, 640, 7, 1, 128, 512, {"window": 64}, qk_norm=True)
    assert faults(shapes_for(shape), device, dtype) == {}


def scaled_attention(batch, plan=triton.plan_attention):
    return lambda *args: plan(batch)(*args) * 1.01


def no_cache_write(qkv, batch, cos_sin_cache, cache, *rest, rope=triton.rope_and_cache):
    return rope(qkv, batch, cos_sin_cache, cache.clone(), *rest)


def no_compile(*args):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("kernel", "fault", "named"),
    [
        ("add_rms_norm", lambda x, *_: (x, x), "differs"),
        ("activate", lambda x, _: x.chunk(2, 1)[0] * torch.nan, "differs"),
        ("plan_attention", scaled_attention, "differs"),
        ("rope_and_cache", no_cache_write, "differs"),
        ("sample", lambda logits, _: logits.argmax(-1).int(), "differs"),
        ("activate", no_compile, "RuntimeError: ptxas fatal"),
    ],
)
def test_a_faulty_kernel_is_named(monkeypatch, device, kernel, fault, named):
    monkeypatch.setattr(triton, kernel, fault)
    assert named in faults(shapes_for(TINY, {kernel}), device, torch.float32)[kernel]


def full_rotations_only(qkv, batch, cos_sin_cache, *rest, rope=triton.rope_and_cache):
    is_partial = cos_sin_cache is not None and 2 * cos_sin_cache.shape[2] < qkv.shape[2]
    return rope(qkv, batch, None if is_partial else cos_sin_cache, *rest)


def always_rotates(qkv, batch, cos_sin_cache, *rest, rope=triton.rope_and_cache):
    return rope(
        qkv, batch, qkv.new_ones(300, 2, 8) if cos_sin_cache is None else cos_sin_cache, *rest
    )


def no_window(batch, plan=triton.plan_attention):
    return lambda queries, cache, layer, sinks: plan(batch)(
        queries, cache, replace(layer, window=None)
    )


def second_layer(**changes):
    return {"layers": (TINY.layers[0], replace(TINY.layers[1], **changes))}


@pytest.mark.parametrize(
    ("changes", "kernel", "fault"),
    [
        (
            {"activation": Activation("gelu_tanh")},
            "activate",
            lambda x, _, right=triton.activate: right(x, Activation()),
        ),
        (second_layer(window=4096), "plan_attention", no_window),
        (second_layer(rope=None), "rope_and_cache", always_rotates),
        (
            second_layer(rope=1) | {"ropes": (rope(16), rope(12))},
            "rope_and_cache",
            full_rotations_only,
        ),
    ],
)
def test_the_check_covers_what_a_family_uses(monkeypatch, device, changes, kernel, fault):
    monkeypatch.setattr(triton, kernel, fault)
    shapes = shapes_for(replace(TINY, **changes), {kernel})
    assert "differs" in faults(shapes, device, torch.float32)[kernel]


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ConfigError, match="--dtype float32"):
        load_triton(Device(), torch.bfloat16)


def test_a_missing_compiler_is_an_error_and_no_fallback(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    device = Device()
    device.id = torch.device("cuda", 0)
    with pytest.raises(ConfigError, match="compiler"):
        load_triton(device, torch.float32)


@pytest.mark.offline
def test_torchs_kernels_need_no_triton_and_the_interpreter_no_setting():
    program = """
import os, sys, torch
from aioinfer.runner import startup
assert "triton" not in sys.modules
import triton.language
from aioinfer.kernels import triton
assert triton.add_rms_norm(torch.full((1, 4), 2.0), None, torch.ones(4), 0.0)[0].eq(1).all()
assert "TRITON_INTERPRET" not in os.environ
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.offline
class TestFallbacks:
    @pytest.fixture
    def right(self, llama):
        return generate(llama.start(Device(), kernels="torch"), REQUESTS)

    def test_a_failed_check_falls_back_to_torch(self, llama, right, monkeypatch, caplog):
        monkeypatch.setattr(triton, "activate", no_compile)
        runner = llama.start(PretendGpu(), **SMALL)
        assert "activate runs as torch, since triton failed: RuntimeError: ptxas" in caplog.text
        assert runner.graphs.sizes == [1, 2, 4, 8]
        assert generate(runner, REQUESTS) == right

    def test_a_failed_check_is_an_error_if_triton_was_asked_for(self, llama, monkeypatch):
        monkeypatch.setattr(triton, "activate", no_compile)
        with pytest.raises(ConfigError, match=r"ptxas fatal.*--kernels auto"):
            llama.start(PretendGpu(), kernels="triton")

    def test_a_failed_capture_falls_back_to_eager_steps(self, llama, right, caplog):
        class FailsAtTheSecond(PretendGpu):
            captures = 0

            def capture(self, work):
                self.captures += 1
                if self.captures == 2:
                    raise RuntimeError("operation not permitted when stream is capturing")
                return pytest.fail

        runner = llama.start(FailsAtTheSecond(), **SMALL)
        assert "without CUDA graphs: operation not permitted" in caplog.text
        assert generate(runner, REQUESTS) == right

    def test_a_peers_failed_capture_discards_ours(self, caplog):
        class Peers(dry_run.AbsentPeers):
            answers = iter([1000, False])  # its blocks and its graphs

            def all_reduce_min(self, value):
                return min(value, next(self.answers))

        with dry_run.recording():
            runner = dry_run.start(
                LLAMA, collectives=Peers(ParallelState()), kv_cache_memory_bytes=1 << 30, **SMALL
            )
        assert (runner.limits.blocks, runner.graphs.sizes) == (1000, [])
        assert "another rank failed" in caplog.text


@pytest.mark.offline
class TestMemory:
    TOKEN = 4 * 2 * 8 * 128 * 2  # layers, key and value, KV heads, head size, bytes

    def start(self, spare, **settings):
        with dry_run.recording():
            return dry_run.start(LLAMA, device=dry_run.MetaDevice(spare), **SMALL, **settings)

    def test_the_cache_takes_what_is_spare(self):
        runner = self.start(spare := 10**10)
        assert spare - 16 * self.TOKEN < runner.cache.nbytes <= spare
        assert runner.limits.max_length == 131_072

    def test_an_8_bit_cache_holds_twice_the_tokens(self):
        runner = self.start(spare := 4096 * self.TOKEN, kv_cache_dtype="fp8")
        assert (runner.cache.nbytes, runner.limits.max_length) == (spare, 8192)

    def test_the_length_shrinks_to_what_fits(self):
        assert self.start(5000 * self.TOKEN).limits.max_length == 4992

    def test_a_length_that_cannot_fit_is_refused(self):
        with pytest.raises(ConfigError, match=r"--gpu-memory-utilization.*--max-model-len 4992"):
            self.start(5000 * self.TOKEN, max_model_len=8192)

    def test_weights_that_leave_nothing_are_refused(self):
        with pytest.raises(ConfigError, match="room for 0 tokens"):
            self.start(-(10**9))

    @pytest.mark.parametrize(
        ("spare", "per_token", "taken"),
        [
            (60 << 30, 1 << 20, (1024, 8192)),
            (60 << 30, 4 << 20, (256, 2048)),  # the larger step would take half of the cache
            (1 << 30, 1 << 10, (256, 2048)),  # or shorten the context
        ],
    )
    def test_a_large_card_takes_larger_steps_if_they_cost_little(
        self, spare, per_token, taken, monkeypatch
    ):
        monkeypatch.setattr(dry_run.MetaDevice, "is_large", True)
        monkeypatch.setattr(
            Startup,
            "_spare_memory",
            lambda _, model, limits: spare - per_token * limits.max_num_batched_tokens,
        )
        with dry_run.recording():
            runner = dry_run.start(LLAMA)
        assert (runner.limits.max_num_seqs, runner.limits.max_num_batched_tokens) == taken
        assert runner.graphs.sizes[-1] == taken[1]

    def test_a_given_size_wins(self):
        assert self.start(0, kv_cache_memory_bytes=1 << 30).cache.nbytes == 1 << 30


class TestCompileCache:
    @pytest.fixture(autouse=True)
    def no_home(self, monkeypatch, tmp_path):
        """Under a file, since permissions do not bind root."""
        (tmp_path / "file").touch()
        (tmp_path / "temp").mkdir()
        monkeypatch.setenv("TRITON_HOME", str(tmp_path / "file"))
        monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
        monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))

    def test_tritons_own_folder_comes_first(self, monkeypatch, tmp_path):
        monkeypatch.setenv("TRITON_HOME", str(tmp_path))
        monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "service"))
        with writable_cache():
            assert Path(knobs.cache.dir) == tmp_path / ".triton/cache"

    def test_then_systemds(self, monkeypatch, tmp_path):
        monkeypatch.setenv("CACHE_DIRECTORY", f"{tmp_path}/one:{tmp_path}/two")
        with writable_cache():
            assert Path(knobs.cache.dir) == tmp_path / "one/triton"
        assert (tmp_path / "one/triton").is_dir()

    @pytest.mark.parametrize("home", ["file", "~/"])
    def test_then_a_private_one_that_is_removed(self, monkeypatch, tmp_path, caplog, home):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("TRITON_HOME", home)
        with writable_cache():
            folder = Path(knobs.cache.dir)
            assert folder.stat().st_mode & 0o777 == 0o700
            (folder / "kernel.cubin").touch()
        assert "TRITON_CACHE_DIR" in caplog.text
        assert "TRITON_CACHE_DIR" not in os.environ
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "temp"]
