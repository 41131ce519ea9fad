"""`python -m bench.limits` and `python -m bench.soak`."""

import json
import os
import subprocess
import sys

import pytest

from bench.chaos.soak import verdict
from bench.host.limits import judge
from bench.report import Row
from tests.servers import ROOT
from tests.tiny import make_checkpoint


def run(module, folder, *flags):
    command = [sys.executable, "-m", module, f"--output={folder}/out.json", *flags]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (folder / "out.json").exists(), done.stdout + done.stderr
    rows = {row["name"]: row for row in json.loads((folder / "out.json").read_text())["rows"]}
    assert done.returncode == any(row["problem"] for row in rows.values())
    return rows


def test_limits_at_toy_size(tmp_path):
    make_checkpoint(tmp_path)
    rows = run("bench.limits", tmp_path, "--toy", f"--model={tmp_path}")
    assert not any(row["problem"] for row in rows.values())
    figures = {name: row["figures"] for name, row in rows.items()}
    for name in ("streams", "text", "token ids", "chat", "truncated", "tokenize"):
        assert 0 < figures[name]["health_p50_ms"] <= figures[name]["health_p99_ms"]
    for name, size in (("prompt", "prompt_tokens"), ("batch", "choices")):
        assert figures[f"tenfold {name}"][size] == 10 * figures[f"usual {name}"][size]


@pytest.mark.parametrize(
    ("figures", "problem"),
    [
        ({"streams": 1000, "max_open": 999}, "only 999"),
        ({"health_p99_ms": 101}, "101 ms"),
        ({"time_growth": 16, "memory_growth": 10}, "time grew"),
        ({"time_growth": 10, "memory_growth": 16}, "memory grew"),
    ],
)
def test_a_missed_target_is_a_problem(figures, problem):
    assert problem in judge(Row("", figures)).problem
    assert judge(Row("", dict.fromkeys(figures, 10))).problem is None


def test_a_short_soak(tmp_path):
    rounds = run("bench.soak", tmp_path, "--requests=205")
    del rounds["levels"]  # too soon to tell
    assert not any(row["problem"] for row in rounds.values())
    assert sum(r["figures"]["finished"] + r["figures"]["aborted"] for r in rounds.values()) == 205


def test_growth_after_the_first_round_is_a_leak():
    def problem(*levels):
        rounds = [Row("", {"resident_mb": mb, "descriptors": fds}) for mb, fds in levels]
        return verdict(rounds).problem

    assert problem((396, 18), (400, 20), (401, 20), (402, 20)) is None
    assert "peaked at +2.50%" in problem((400, 20), (405, 20), (410, 20), (405, 20))
    assert "changed it by +1.50%" in problem((400, 20), (400, 20), (403, 20), (406, 20))
    assert "descriptors by +1" in problem((400, 20), (400, 20), (400, 20), (400, 21))
