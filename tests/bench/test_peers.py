"""`python -m bench.peers` and `bench.latency`, with no peer installed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench import ROOT
from bench.cpu import accuracy, peers, plot
from bench.cpu.turns import Turns
from tests.tiny import make_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_checkpoint(folder)
    return folder


def run_toy(module, model, folder, *flags):
    toy = ["--toy", f"--model={model}", "--repeats=1", f"--output={folder}/out.json"]
    done = subprocess.run(
        [sys.executable, "-m", module, *toy, *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((folder / "out.json").read_text())["rows"]
    return {row["name"]: row["figures"] for row in rows}


def test_a_peer_is_started_and_compared(model, tmp_path):
    """aioinfer takes vLLM's command line, so it stands in for it."""
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m aioinfer "$@" --device=cpu\n')
    program.chmod(0o755)
    rows = run_toy("bench.peers", model, tmp_path, f"--vllm={program}", "--workload=batch")
    assert list(rows) == ["batch, vllm", "batch, vllm float32", "aioinfer", "vllm", "vllm float32"]
    batch = rows["batch, vllm"]
    assert batch["ratio"] == batch["ours_tokens_per_s"] / batch["theirs_tokens_per_s"]
    assert rows["vllm"]["peak_resident_gb"] > 0.1  # torch alone is more


def test_quantized_weights_are_compared_with_the_default(tmp_path):
    make_checkpoint(tmp_path, intermediate_size=128)
    rows = run_toy("bench.peers", tmp_path, tmp_path, "--workload=quantized")
    assert list(rows) == [f"quantized, {name} against 16 bits" for name in ("-q fp8", "4-bit")]


def problems(workload, ours, **rates):
    matches = {name: peers.Match(Turns(ours), Turns([rate])) for name, rate in rates.items()}
    return [row.problem for row in peers.speed_rows(workload, matches) if row.problem]


def test_speed_is_held_against_the_best_peer():
    [problem] = problems("batch", [120], vllm=90, llama=110)
    assert "1.09 times llama's" in problem
    assert not problems("batch", [133], vllm=90, llama=110)


def test_one_slow_turn_of_a_single_stream_is_a_problem():
    assert "one turn had 0.80" in problems("single", [130, 80, 130], llama=100)[0]
    assert not problems("single", [130, 95, 130], llama=100)


def test_streams_are_judged_by_cpu_time():
    [row] = peers.speed_rows("streams", {"vllm": peers.Match(Turns([2], [10]), Turns([1], [45]))})
    assert row.figures["cpu_time_ratio"] == 4.5 and row.problem is None


def test_a_start_is_held_against_vllm_and_the_imports():
    seconds = {"imports": 4, "aioinfer": 6, "vllm": 24}
    assert peers.ready_row(seconds).problem is None
    assert "3.0 times sooner" in peers.ready_row(seconds | {"vllm": 18}).problem
    assert "3.0 s more than" in peers.ready_row(seconds | {"imports": 3}).problem


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--vllm=./no-such-program", "not a program"),
        (f"--llama-server={sys.executable}", "needs --gguf"),
    ],
)
def test_a_missing_peer_is_refused(flag, problem, capsys):
    with pytest.raises(SystemExit):
        peers.main([flag])
    assert problem in capsys.readouterr().err


def test_latency_runs_at_toy_size(model, tmp_path):
    rows = run_toy("bench.latency", model, tmp_path, f"--plot={tmp_path}/plot.svg")
    assert list(rows) == ["1 at once", "2 at once", "one stream's limit", "logprobs"]
    assert rows["one stream's limit"]["reached_percent"] > 0
    assert rows["logprobs"]["tokens"] > 10 and rows["logprobs"]["mean_error"] < 0.01
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}circle")) == 2


def test_wrong_logprobs_are_a_problem(model):
    assert "mean error" in accuracy.compare(model, [[1, 2, 3]], [[0.0, 0.0]]).problem


def test_an_axis_covers_its_values_in_round_steps():
    assert plot.ticks(173) == [0, 50, 100, 150, 200]
    assert plot.ticks(6) == [0, 1, 2, 3, 4, 5, 6]
