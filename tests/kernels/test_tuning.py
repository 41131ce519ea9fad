"""`aioinfer tune`: what it picks, what it stores, and what a start makes of that."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.errors import FaultError
from aioinfer.kernels import triton
from aioinfer.kernels.candidates import candidates_for
from aioinfer.kernels.candidates.base import Candidates, Knob, Target
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.kernels.shapes.pointwise import RMSNormShape
from aioinfer.kernels.shapes.products import DenseProductShape
from aioinfer.kernels.table import Candidate
from aioinfer.kernels.tuning import results as results_module
from aioinfer.kernels.tuning import search as search_module
from aioinfer.kernels.tuning.results import Results
from aioinfer.kernels.tuning.search import search
from aioinfer.machine.device import Device
from tests.kernels.dry_run import GPUS, recording, start
from tests.kernels.shapes import LLAMA
from tests.lifecycle.faults import inject
from tests.reference import greedy
from tests.servers import ROOT, Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.offline

H100 = Target(triton, GPUS[90], torch.bfloat16, torch.bfloat16)
ATTENTION = AttentionShape(heads=32, kv_heads=8, head_dim=128, spec=AttentionSpec(scale=128**-0.5))
SETTINGS = {"short": "16x32/2w/3s", "long": "64x128/4w/3s", "shares": "2", "long_shares": "4"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOINFER_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


def store(shape, settings, card="meta", target=H100):
    results = Results(card)
    results.prepare()
    results.write(candidates_for(shape, target), settings, 1.5)


class Scripted(Candidates):
    """Each option of one knob has a time, and the option's name says what is wrong with it."""

    def __init__(self, times, default="right"):
        super().__init__(RMSNormShape(size=8), Target(triton, GPUS[90], *[torch.float32] * 2))
        self._times = times
        self._default = default

    def defaults(self):
        return [self._candidate(self._default, 100), self.reference()]

    def knobs(self):
        return [Knob("tile", self._times, ["step"])]

    def with_settings(self, settings):
        return self._candidate(settings["tile"], self._times[settings["tile"]])

    def timed_calls(self, step, function, cases):
        return function.seconds

    def _candidate(self, name, seconds):
        def add_rms_norm(*args):
            if name == "broken":
                raise RuntimeError("out of resource: shared memory")
            normed, total = self.reference().function(*args)
            return normed * (1.01 if name == "wrong" else 1), total

        add_rms_norm.seconds = seconds
        return Candidate(name, add_rms_norm)


class TestSearch:
    @pytest.fixture(autouse=True)
    def scripted_clock(self, monkeypatch):
        monkeypatch.setattr(search_module._Search, "_seconds_per_call", lambda _, seconds: seconds)

    def test_the_fastest_option_that_is_right_wins(self, caplog):
        caplog.set_level(logging.INFO)
        times = {"wrong": 1, "broken": 1, "best": 80, "better": 90}
        assert search(Scripted(times), Device()) == ({"tile": "best"}, pytest.approx(1.25))
        assert "Skipping tile=wrong: a row differs" in caplog.text
        assert "Skipping tile=broken: RuntimeError: out of resource" in caplog.text

    def test_noise_does_not_win(self):
        assert search(Scripted({"alike": 99}), Device()) == ({}, 1)

    def test_a_library_that_fails_is_turned_off(self):
        assert search(Scripted({"off": 150}, default="broken"), Device()) == ({"tile": "off"}, 1)

    def test_nothing_wins_against_a_wrong_default(self):
        with pytest.raises(FaultError, match="default kernel"):
            search(Scripted({"best": 1}, default="wrong"), Device())


class TestResults:
    def attention_tiles(self):
        with recording(90) as recorder:
            start(LLAMA, max_num_batched_tokens=16, kv_cache_memory_bytes=1 << 30)
        return {
            tuple(launch.options[key] for key in ("ROWS", "KEYS", "num_warps", "num_stages"))
            for launch in recorder.launches
            if launch.name == "_paged_attention"
        }

    def test_a_start_launches_the_winners_tiles(self):
        reasoned = self.attention_tiles()
        store(ATTENTION, SETTINGS)
        assert self.attention_tiles() == {(16, 32, 2, 3), (64, 128, 4, 3)} != reasoned

    def test_a_dense_winner_takes_only_its_own_shapes_small_steps(self):
        store(DenseProductShape(outputs=6144, inputs=4096), {"triton_up_to": "16"})
        with recording(90) as recorder:
            start(LLAMA, max_num_batched_tokens=64, kv_cache_memory_bytes=1 << 30)
        products = [each.args for each in recorder.launches if each.name == "multiply_tiles"]
        assert {len(args[0]) for args in products} == {1, 2, 4, 8, 16}
        assert all((6144, 4096) in [getattr(x, "shape", 0) for x in args] for args in products)

    def test_another_card_or_type_gets_no_winner(self):
        store(ATTENTION, SETTINGS)
        assert Results("meta").read(candidates_for(ATTENTION, H100)).settings == SETTINGS
        assert Results("another card").read(candidates_for(ATTENTION, H100)) is None
        eight_bits = Target(triton, GPUS[90], torch.bfloat16, torch.float8_e4m3fn)
        assert Results("meta").read(candidates_for(ATTENTION, eight_bits)) is None

    @pytest.mark.parametrize(
        "damage",
        [
            lambda text: b"",
            lambda text: text[: len(text) // 2],
            lambda text: text.replace(b"meta", b"\xff\xfe"),
            lambda text: b"[" * 100_000,
            lambda text: text.replace(b'"2"', b"2"),
            lambda text: text.replace(b"64x128", b"64x99999999"),
            lambda text: text.replace(b'"long"', b'"longer"'),
            lambda text: text.replace(b'"software": "', b'"software": "0'),
        ],
    )
    def test_a_damaged_or_stale_result_is_ignored(self, folder, damage, caplog):
        caplog.set_level(logging.INFO)
        store(ATTENTION, SETTINGS)
        [file] = folder.iterdir()
        file.write_bytes(damage(file.read_bytes()))
        assert Results("meta").read(candidates_for(ATTENTION, H100)) is None
        assert f"Ignoring the tuning result {file}" in caplog.text

    def test_a_service_reads_what_root_stored(self, monkeypatch, tmp_path):
        monkeypatch.delenv("AIOINFER_TUNING_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "service"))
        monkeypatch.setattr(results_module, "MACHINE_FOLDER", machine := tmp_path / "machine")
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        umask = os.umask(0o077)
        try:
            store(ATTENTION, SETTINGS)
        finally:
            os.umask(umask)
        modes = [path.stat().st_mode & 0o777 for path in (machine, *machine.iterdir())]
        assert modes == [0o755, 0o644]
        monkeypatch.setattr(os, "geteuid", lambda: 999)
        assert Results("meta").read(candidates_for(ATTENTION, H100)).settings == SETTINGS
        store(ATTENTION, {"shares": "3"})
        assert Results("meta").read(candidates_for(ATTENTION, H100)).settings == {"shares": "3"}


# Fewer options, since the interpreter is slow, and a clock by which each option beats the last.
QUICKLY = """
    import itertools
    from aioinfer.kernels.candidates import attention
    from aioinfer.kernels.tuning import search
    attention._SHORT_TILES, attention._LONG_TILES, attention._STAGES = [(128, 4)], [], [3]
    attention._SHARES = attention._LONG_SHARES = []
    attention._INTERPRETED_SCALE = 512
    def seconds(self, candidate, steps, real=search._Search._seconds):
        assert real(self, candidate, steps) > 0
        return 1 if "tuned" in candidate.name else 2
    search._Search._seconds = seconds
"""
INTERPRETED = ("--kernels", "triton", "--dtype", "float16", "--max-num-batched-tokens", "8")


def tune(*arguments, env=None):
    command = [sys.executable, "-m", "aioinfer", "tune", *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=500)


def test_a_server_answers_as_before_with_what_the_command_found(folder, tmp_path):
    model = tmp_path / "model"
    reference = make_checkpoint(model, num_hidden_layers=1, max_position_embeddings=16)
    done = tune(model, *INTERPRETED, "-tp", 2, env=inject(tmp_path, QUICKLY))
    assert done.returncode == 0, done.stderr
    assert "2.00x with tuned (short=16x128/4w/3s)" in done.stderr
    winners = [json.loads(file.read_text()) for file in folder.iterdir()]
    assert sum(winner["settings"] == {"triton_up_to": "16"} for winner in winners) >= 3

    # Rank 1 lacks attention's result, as a rank on another host may.
    other = tmp_path / "other"
    other.mkdir()
    for file in folder.iterdir():
        if "Dense" in file.read_text():
            (other / file.name).write_bytes(file.read_bytes())
    report = f"""
    from aioinfer.kernels import reference, triton
    from aioinfer.runner.kernel_choice import KernelChoice
    for name in "add_rms_norm", "rope_and_cache", "activate", "sample":
        setattr(triton, name, getattr(reference, name))
    if RANK == 1:
        os.environ["AIOINFER_TUNING_DIR"] = {str(other)!r}
    @before(KernelChoice, "table")
    def _(choice, *_):
        for shape, name in choice.names().items():
            say(f"rank {{RANK}}: {{type(shape).__name__}} runs {{name}}")
    """
    with Server(model, *INTERPRETED, "-tp", 2, env=inject(tmp_path, report)) as server:
        assert server.ready().tokens([1, 2, 3], max_tokens=3) == [greedy(reference, [1, 2, 3], 3)]
        for rank in 0, 1:
            assert f"rank {rank}: DenseProductShape runs tuned (triton_up_to=16)" in server.log
            assert f"rank {rank}: AttentionShape runs triton\n" in server.log
        assert not server.call("/health")[1].get("fallbacks")


def test_the_time_limit_ends_a_search_that_hangs(tiny, tmp_path):
    hangs = "from aioinfer.cli import tune\ntune._tune = lambda config: hang()"
    done = tune(tiny.folder, "--time-limit", 0.5, env=inject(tmp_path, hangs))
    assert done.returncode == os.EX_TEMPFAIL
    assert "time limit of 0.5 s is over" in done.stderr


def test_a_machine_with_no_gpu_has_nothing_to_tune(tiny):
    done = tune(tiny.folder)
    assert done.returncode == os.EX_CONFIG
    assert "no GPU is in use here" in done.stderr
