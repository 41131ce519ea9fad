"""`python -m bench.cpu`, and the server that the benchmarks start."""

import json
import subprocess
import sys

import psutil
import pytest

from aioinfer.capacity.client import ServerError, Target
from bench import ROOT
from bench.cpu.command import process_row, speed_row
from bench.server import Server, serve
from tests.tiny import make_checkpoint


def test_it_runs_at_toy_size(tmp_path):
    make_checkpoint(tmp_path)
    flags = ["--toy", f"--model={tmp_path}", "--repeats=1", f"--output={tmp_path}/cpu.json"]
    command = [sys.executable, "-m", "bench.cpu", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "cpu.json").read_text())
    rows = {row["name"]: row["figures"] for row in report["rows"]}
    assert list(rows) == ["single", "batch", "prefill", "server", "streams"]
    assert rows["single"]["transformers_tokens_per_s"] > 0
    assert (
        rows["prefill"]["tokens_per_s"]
        == (report["workloads"]["prefill"]["median"]["input_tokens_per_s"])
    )
    assert rows["server"]["peak_resident_gb"] > 0.1  # torch alone is more
    assert rows["streams"]["tokens_per_s"] > 0


def test_a_missed_target_is_a_problem():
    assert speed_row("single", 30, 20, target=1.5).problem is None
    assert "1.45 times" in speed_row("single", 29, 20, target=1.5).problem
    assert process_row(1, 1_990_000_000).problem is None
    assert "2.01 GB" in process_row(1, 2_010_000_000).problem


def test_a_server_that_cannot_start_shows_its_log(tmp_path):
    with (
        pytest.raises(ServerError, match=r"(?s)while starting.*max-num-seqs"),
        serve(str(tmp_path), "--max-num-seqs=0"),
    ):
        pass


def test_fallback_warnings_are_found(tmp_path):
    (tmp_path / "log").write_text("Loading\nSLOWER: running without CUDA graphs\nReady\n")
    server = Server(Target(""), 0, psutil.Process(), tmp_path / "log")
    assert server.fallbacks() == ["SLOWER: running without CUDA graphs"]
